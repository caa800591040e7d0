#!/bin/sh
set -eu
(cd ../node && sh setup.sh)

# The python recipe has done this for the interpreter's image.
if [ ! -e /usr/bin/python ]; then
	ln -s python3 /usr/bin/python
	rm /usr/lib/python3.*/EXTERNALLY-MANAGED
	printf '%s\n' '[global]' 'disable-pip-version-check = true' 'no-input = true' 'root-user-action = ignore' >/etc/pip.conf
	python3 -m compileall -q -f -j0 --invalidation-mode unchecked-hash /usr/lib/python3.*
fi

# Starting a process is slow on gVisor, so a terminal's shell starts none to find its colours, or to clear a console.
TERM=xterm-256color dircolors -b >/etc/ls-colors.sh
sed -i 's#eval "..dircolors -b)"#. /etc/ls-colors.sh#' /etc/skel/.bashrc
grep -q /etc/ls-colors.sh /etc/skel/.bashrc
rm /etc/skel/.bash_logout

# Every sandbox has a user of its own with the id 1000.
useradd --create-home --user-group --uid 1001 --shell /bin/bash user
chmod 755 /home/user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
install -m 755 sudo.sh /usr/libexec/e2b-sudo
install -m 755 sudo.py /usr/libexec/e2b-sudo.py
ln -s /usr/libexec/e2b-sudo.py /usr/local/bin/sudo
mkdir -p /usr/local/lib/node_modules /usr/local/share/man
find /usr/local -type d -exec chown user:user {} +

# Each command is a login shell. Debian's profile would start processes, and replace a template's PATH.
install -m 644 profile /etc/profile

echo "stage: checking"
python -m pip --version
ss --version
test -e /usr/share/terminfo/x/xterm-256color -o -e /lib/terminfo/x/xterm-256color
