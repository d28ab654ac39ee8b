"""accelerate launch train.py [RECIPE] [key=value ...]: the same as `scm train`."""

from scm.cli.app import main
from scm.cli.training import train

if __name__ == "__main__":
    main(train)
