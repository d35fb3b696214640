"""Run a script whose search switches its setups at random: switched_loop.py SEED SCRIPT [ARGUMENT...]"""

import runpy
import sys

import switching

switching.at_random(int(sys.argv[1]))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
