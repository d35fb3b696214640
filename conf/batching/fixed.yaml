# batching.size sets the examples a batch; the budget plays no part.
layout: fixed
