"""Keeping a sweep's secrets out of its records: those of the environment stay there, and the others go to a vault."""

import json
import re
from collections.abc import Collection

from sweeper.errors import BadInput
from sweeper.records import PrepareRequest, files
from sweeper.redaction import RANDOM_TEXT, URL_PASSWORD, Vault, of_environment


def refuse_those_of_environment(config: str, variables_read: Collection[str]) -> None:
    """Refuse a config, given as JSON, that took a secret from the environment.

    Either it interpolated the variable, or the shell pasted the value in, which shows only as a match that cannot be
    chance. An ordinary word that a variable happens to hold too is no secret.
    """
    for name, secret in of_environment():
        spelt = json.dumps(secret, ensure_ascii=False)[1:-1]
        pasted = RANDOM_TEXT.search(secret) or re.search(rf"{re.escape(name)}=\W*{re.escape(spelt)}", config)
        if spelt in config and (name in variables_read or pasted or spelt in URL_PASSWORD.findall(config)):
            raise BadInput(
                f"The configuration holds a secret from the environment ({name}), and would be written to the output "
                "folder. Jobs inherit the environment, so leave the secret there."
            )


def hide(order: PrepareRequest, vault: Vault) -> None:
    order.settings = files.mapped(order.settings, vault.hide)
    for request in order.requests:
        request.hide_secrets(vault)
        for choice in request.choices:
            if choice.setup.runs_user_code and files.mapped(choice.setup, vault.hide) is not choice.setup:
                raise BadInput(
                    "A knob or an option of your own holds a secret, which winner.yaml would have to carry. "
                    "Let your code read it from the environment."
                )
