"""The simulator's command line, pytest plugin and reports.

Nothing here imports torch or registers the device, so pytest can load the plugin in any project.
"""

import pkgutil

# Run from a source checkout, this finds the compiled module in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)
