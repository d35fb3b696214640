"""One module a group of options. Each applies its option and proves that it acted; `recipe` orders them."""
