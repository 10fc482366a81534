import sys

from gpu_krls.cli.main import run_as_program

sys.exit(run_as_program())
