"""python sample.py MODEL [--steps 2] [--out samples.png]: the same as `scm sample`."""

from scm.cli.app import main
from scm.cli.models import sample

if __name__ == "__main__":
    main(sample)
