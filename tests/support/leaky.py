"""A script that is given secrets, loads one more, prints them all beside its data, and fails with them if asked."""

import os
import sys

import train

GIVEN = ["--hf_token", "pl4nted-flag", "--data", "https://me:pl4nted-url@host.invalid/rows", "--wandb_key=pl4nted-key"]
PRIVATE = "a private record"


def fail_if_asked():
    if os.environ.get("FAIL"):
        raise RuntimeError(f"denied {sys.argv} {os.environ['DB_PASSWORD']} {os.environ['MY_API_KEY']}")


if __name__ == "__main__":
    assert sys.argv[1:] == GIVEN
    os.environ["DB_PASSWORD"] = "pl4nted-dotenv"
    print(PRIVATE, sys.argv, os.environ["DB_PASSWORD"], os.environ["MY_API_KEY"], flush=True)
    fail_if_asked()
    train.main("plain")
