"""The one build step that pyproject.toml cannot describe: the start-up hook goes beside the package."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "_torch_disc_hook"
# Python runs this line when it starts, and would print an error each time after a half-finished uninstall.
IMPORT_HOOK = f'import sys; exec("try: import {HOOK}; {HOOK}.watch()\\nexcept ImportError: pass")\n'


class BuildWithHook(build_py):
    def run(self) -> None:
        # setuptools would ship what an earlier build left here, modules that have since been deleted too.
        shutil.rmtree(Path(self.build_lib, "torch_disc"), ignore_errors=True)
        super().run()
        # Real files in an editable install too, so that they outlive the checkout.
        site = Path(
            self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        )
        shutil.copy("torch_disc/autoload.py", site / f"{HOOK}.py")
        (site / f"{HOOK}.pth").write_text(IMPORT_HOOK)


setup(cmdclass={"build_py": BuildWithHook})
