import sys

from npu_sim_tools.cli import main

sys.exit(main())
