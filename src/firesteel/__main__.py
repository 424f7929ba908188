"""`python -m firesteel`."""

from firesteel.cli import main

raise SystemExit(main())
