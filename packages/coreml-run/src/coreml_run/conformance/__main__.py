import sys

from coreml_run.conformance.runner import main

sys.exit(main())
