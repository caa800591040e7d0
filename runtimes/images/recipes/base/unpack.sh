#!/bin/sh
# Runs as a hook of mmdebstrap, outside the image. It downloads packages and unpacks them into the folder $1,
# and leaves each one's control files and list of files in recipes/packages, for register.pl.
set -eu
cd "$1"
shift
mkdir recipes/packages

echo "stage: downloading packages"
# This is how mmdebstrap itself learns which files apt would install.
APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq -o Debug::pkgDpkgPm=1 -o Dir::Log=/dev/null \
	-o "DPkg::Pre-Install-Pkgs::=cat >'$PWD/recipes/debs'" install "$@" 2>recipes/log || { cat recipes/log && exit 1; }
# Nothing of the host's apt set-up stays.
rm -rf etc/apt var/lib/apt var/cache/apt/*.bin

echo "stage: unpacking packages"
# shellcheck disable=SC2016 # the inner shell expands these
xargs -a recipes/debs -d '\n' -n 8 -P "$(nproc)" bash -ec '
	set -o pipefail
	for deb; do
		control=recipes/packages/${deb##*/}
		dpkg-deb --control "$deb" "$control"
		dpkg-deb --fsys-tarfile "$deb" | tar --extract --verbose --quoting-style=literal --keep-directory-symlink \
			--exclude=./usr/share/{man/*/*,info/*,locale/*,lintian,bash-completion} --exclude=./{dev,proc,sys} >"$control/list"
	done' unpack
