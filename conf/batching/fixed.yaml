# batching.size sets the examples per batch; the budget plays no part.
layout: fixed
