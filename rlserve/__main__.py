from rlserve.cli import main

raise SystemExit(main())
