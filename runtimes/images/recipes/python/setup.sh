#!/bin/sh
set -eu
packages=/usr/lib/python3/dist-packages
ln -s python3 /usr/bin/python

# With no marker, pip falls back to a user install, which PYTHONUSERBASE puts in the workspace.
rm /usr/lib/python3.*/EXTERNALLY-MANAGED
printf '%s\n' '[global]' 'disable-pip-version-check = true' 'no-cache-dir = true' 'no-input = true' >/etc/pip.conf

# Each of these would be imported at every start.
rm -f "$packages"/*.pth /usr/lib/python3.*/sitecustomize.py

for dir in /usr/lib/python3.*; do install -m 644 buffering.py "$dir/sitecustomize.py"; done

# numpy.testing imports from numpy/_core/tests.
find "$packages/numpy" "$packages/pandas" "$packages/matplotlib" "$packages/mpl_toolkits" \
	-type d -name tests ! -path '*/numpy/_core/tests' -prune -exec rm -r {} +
rm -rf "$packages"/numpy/_core/tests/test_* "$packages/numpy/_core/tests/data"

# matplotlib keeps its font list in the home folder, which is new for every job.
fonts="$packages/matplotlib/font_manager.py"
sed -i 's|mpl.get_cachedir(), f"fontlist|"/var/cache/matplotlib", f"fontlist|' "$fonts"
mkdir -p /var/cache/matplotlib
if [ ! -e /etc/matplotlibrc ]; then cp /usr/share/matplotlib/matplotlib.conf /etc/matplotlibrc; fi

echo "stage: compiling bytecode"
python3 -m compileall -q -f -j0 --invalidation-mode unchecked-hash /usr/lib/python3.* "$packages"

echo "stage: checking"
python3 - <<'END'
import io, matplotlib.pyplot, numpy.testing, pandas, pip, pytest
pandas.Series([1, 2]).plot().figure.savefig(io.BytesIO())
END
test -s /var/cache/matplotlib/fontlist-*.json
