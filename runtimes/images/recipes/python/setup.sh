#!/bin/sh
set -eu
packages=/usr/lib/python3/dist-packages
ln -s python3 /usr/bin/python

# With no marker, pip installs in /usr/local if it can write there. Otherwise PYTHONUSERBASE sends it to the workspace.
rm /usr/lib/python3.*/EXTERNALLY-MANAGED
printf '%s\n' '[global]' 'disable-pip-version-check = true' 'no-cache-dir = true' 'no-input = true' 'root-user-action = ignore' >/etc/pip.conf
# pip refuses to replace a package that has no list of its files. With an empty one, it installs in front of Debian's.
for dir in "$packages"/*.dist-info; do : >"$dir/RECORD"; done

# Each of these would be imported at every start.
rm -f "$packages"/*.pth /usr/lib/python3.*/sitecustomize.py

for dir in /usr/lib/python3.*; do install -m 644 buffering.py "$dir/sitecustomize.py"; done

# numpy.testing imports from numpy/_core/tests.
find "$packages" -type d -name tests ! -path '*/numpy/_core/tests' -prune -exec rm -r {} +
rm -rf "$packages"/numpy/_core/tests/test_* "$packages/numpy/_core/tests/data"

# matplotlib keeps its font list in the home folder, which is new for every job.
fonts="$packages/matplotlib/font_manager.py"
sed -i 's|mpl.get_cachedir(), f"fontlist|"/var/cache/matplotlib", f"fontlist|' "$fonts"
mkdir -p /var/cache/matplotlib
# What no chosen font has comes from this one, whatever a style or seaborn makes of the settings.
cjk=/usr/share/fonts/truetype/wqy/wqy-microhei.ttc
sed -i "s|^        return fpaths$|        return [*fpaths, '$cjk']|" "$fonts"
if [ ! -e /etc/matplotlibrc ]; then cp /usr/share/matplotlib/matplotlib.conf /etc/matplotlibrc; fi

echo "stage: compiling bytecode"
python3 -m compileall -q -f -j0 --invalidation-mode unchecked-hash /usr/lib/python3.* "$packages"

echo "stage: listing fonts"
python3 - "$cjk" /var/cache/matplotlib <<'END'
import dataclasses, io, sys, warnings
import IPython, matplotlib.pyplot, numpy.testing, pip, pytest, seaborn
from matplotlib import font_manager

# Programs ask for the fonts of their authors' desktops by name.
names = """SimHei, SimSun, KaiTi, FangSong, Microsoft YaHei, Microsoft JhengHei, PingFang SC, Heiti TC, STHeiti, Arial Unicode MS,
WenQuanYi Zen Hei, Source Han Sans SC, Source Han Sans CN, Noto Sans CJK SC, Noto Sans CJK TC, Noto Sans CJK JP, Noto Sans CJK KR,
Noto Sans SC, Noto Sans JP, Noto Sans KR, IPAexGothic, IPAGothic, MS Gothic, Meiryo, Yu Gothic, Hiragino Sans,
Malgun Gothic, NanumGothic, AppleGothic"""
manager = font_manager.fontManager
font = next(font for font in manager.ttflist if font.fname == sys.argv[1])
manager.ttflist += [dataclasses.replace(font, name=name.strip()) for name in names.split(",")]
font_manager.json_dump(manager, f"{sys.argv[2]}/fontlist-v{manager.__version__}.json")

warnings.filterwarnings("error", "Glyph")
seaborn.lineplot([1, 2]).set_title("销量 グラフ 한글").figure.savefig(io.BytesIO())
END
