# An llm.c shard of 30,720 generated ids that follow Zipf's law, all below GPT-2's 50,257.
path: bundled:shard.bin
