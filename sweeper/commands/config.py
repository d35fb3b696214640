"""--cfg: showing the composed configuration."""

from omegaconf import OmegaConf

from sweeper.plan import requests
from sweeper.plan.composer import composing
from sweeper.plan.explain import explained


def show_config(overrides: list[str], config_dir: str | None, part: str, resolve: bool) -> int:
    """Of a grid, its first point."""
    with composing(config_dir) as composer:
        first = requests.for_hydra([words[0] for words in requests.grid(overrides, composer).values()])
        config = composer.raw(first)
        keys = [str(key) for key in config if part == "all" or (key == "hydra") == (part == "hydra")]
        with explained():
            print(OmegaConf.to_yaml(OmegaConf.masked_copy(config, keys), resolve=resolve), end="")
    return 0
