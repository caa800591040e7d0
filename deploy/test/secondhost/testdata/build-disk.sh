#!/usr/bin/env bash
# Usage: build-disk.sh FOLDER
# Makes FOLDER, with the kernel and the disk of a Debian 13 host, unless it is there. It needs root.
# The disk holds nothing of Sandpit, so it lasts until this file changes.
set -euo pipefail
mkdir -p "$(dirname "$1")"
exec 9>"$1.lock"
flock 9
[[ ! -d $1 ]] || exit 0
keys=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../../../runtimes/images/keys" && pwd)
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
mkdir "$work/host"
cp -R "$keys" "$work/keys"

# The second disk is a tar archive that the test makes for each boot.
cat >"$work/test.service" <<'END'
[Unit]
After=docker.service
[Service]
ExecStartPre=tar -xf /dev/vda -C /opt
ExecStart=/opt/serve.sh
StandardOutput=journal+console
[Install]
WantedBy=multi-user.target
END

# shellcheck disable=SC2016 # apt fills it in
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
apt-config dump | grep -E '^Acquire::(https?::(Proxy|CaInfo)|Check-Date|Check-Valid-Until|ForceIPv)' >"$work/apt.conf" || true
# The kernel boots with no initramfs, but its package wants a maker of one, and this one is the quickest.
# shellcheck disable=SC2016 # mmdebstrap's shell expands them
mmdebstrap --mode=root --variant=apt --keyring="$work/keys" --aptopt="$work/apt.conf" --aptopt='Acquire::Retries "3"' \
	--dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
	--include=systemd-sysv,udev,dbus,libpam-systemd,apparmor,iptables,linux-image-cloud-amd64,tiny-initramfs \
	--include=docker.io,docker-cli,runsc,postgresql,sudo,login,jq,uidmap,mmdebstrap \
	--setup-hook='mkdir -p "$1"/etc/postgresql-common/createcluster.d' \
	--setup-hook='echo "create_main_cluster = false" >"$1"/etc/postgresql-common/createcluster.d/none.conf' \
	--customize-hook="upload $work/test.service /etc/systemd/system/test.service" \
	--customize-hook='chroot "$1" systemctl enable test.service' \
	--customize-hook='chroot "$1" useradd --create-home --shell /bin/bash --groups docker user' \
	--customize-hook='echo second-host >"$1"/etc/hostname && echo "127.0.0.1 localhost second-host" >"$1"/etc/hosts' \
	--customize-hook='rm "$1"/etc/apt/apt.conf.d/99mmdebstrap' \
	trixie "$work/root" "deb ${mirror:-http://deb.debian.org/debian} trixie main"

cp "$work"/root/boot/vmlinuz-* "$work/host/kernel"
mke2fs -q -t ext4 -d "$work/root" "$work/host/disk" 4G
mv -T "$work/host" "$1"
