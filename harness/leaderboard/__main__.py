import sys

from harness.leaderboard import main

if __name__ == "__main__":
    sys.exit(main())
