# Generated word problems of mixed lengths.
path: bundled:sample.jsonl
