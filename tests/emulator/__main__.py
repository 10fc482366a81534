"""The command, on the emulator: python -m tests.emulator sweep FILE ... --device cuda"""

import sys

from gpu_krls.cli.main import main
from tests.emulator import emulated_gpu

with emulated_gpu():
    sys.exit(main())
