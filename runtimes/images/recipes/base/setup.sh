#!/bin/sh
# Runs as root inside the unpacked image. $1 names the recipe.
set -eu
umask 022
export LANG=C.UTF-8 HOME=/tmp/build-home
mkdir -p "$HOME" /usr/local/bin /workspace /caches
exec >&2

echo "stage: setting up"
cp /usr/share/base-passwd/passwd.master /etc/passwd
cp /usr/share/base-passwd/group.master /etc/group
echo 'sandpit:*:1000:1000:Sandpit:/tmp/home:/bin/bash' >>/etc/passwd
echo 'sandpit:*:1000:' >>/etc/group
printf '%s\n' 'passwd: files' 'group: files' 'hosts: files dns' >/etc/nsswitch.conf
printf '%s\n' '127.0.0.1 localhost sandpit' '::1 localhost' >/etc/hosts
rm -f /etc/hostname /etc/resolv.conf
echo sandpit >/etc/hostname
: >/etc/resolv.conf
ln -sf /usr/share/zoneinfo/Etc/UTC /etc/localtime
ln -sf /proc/mounts /etc/mtab

(cd /usr/share/ca-certificates && printf '%s\n' mozilla/*.crt) >/etc/ca-certificates.conf
cat /usr/share/ca-certificates/mozilla/*.crt >/etc/ssl/certs/ca-certificates.crt
perl -e 'symlink $_, s{.*/(.*)crt}{/etc/ssl/certs/$1pem}r or die $! for @ARGV' /usr/share/ca-certificates/mozilla/*.crt
openssl rehash /etc/ssl/certs 2>/dev/null

# A sandbox's files do not outlast a crash of the host, so dpkg need not wait for the disk.
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/sandpit
perl /recipes/base/register.pl
echo 'debconf debconf/frontend select Noninteractive' | debconf-set-selections
# Scripts take these for granted, and dpkg configures in no order that would ensure them.
ln -s mawk /usr/bin/awk
mkdir -p /usr/share/man/man1
if [ -f "/recipes/$1/prepare.sh" ]; then sh "/recipes/$1/prepare.sh"; fi
DEBIAN_FRONTEND=noninteractive dpkg --configure --pending >/tmp/log 2>&1 || { grep -B3 -A1 '^dpkg: ' /tmp/log && exit 1; }
ldconfig

sed -e '/^#/d' -e 's/^Components:.*/Components: main/' /usr/share/doc/apt/examples/debian.sources >/etc/apt/sources.list.d/debian.sources
cat >/etc/apt/apt.conf.d/sandpit <<'END'
// All that apt keeps counts against a job's disk, and stays in a template.
Acquire::Languages "none";
Acquire::GzipIndexes "true";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
APT::Keep-Downloaded-Packages "false";
// A sandbox need have no other user or terminal.
APT::Sandbox::User "root";
Dpkg::Use-Pty "false";
END
install -m 440 /recipes/base/sudoers /etc/sudoers.d/sandpit
install -m 644 /recipes/base/gitconfig /etc/gitconfig

# All locales take 230 MB, so only the common ones stay. They share files with each other by links.
mv /usr/lib/locale /tmp/locales
mkdir /usr/lib/locale
for locale in C ar_SA cs_CZ da_DK de_AT de_CH de_DE el_GR en_AU en_CA en_GB en_IE en_IN en_NZ en_SG en_US en_ZA \
	es_AR es_ES es_MX fi_FI fr_BE fr_CA fr_CH fr_FR he_IL hi_IN id_ID it_IT ja_JP ko_KR nb_NO nl_BE nl_NL \
	pl_PL pt_BR pt_PT ru_RU sv_SE tr_TR uk_UA zh_CN zh_TW; do
	# A locale that has no other encoding has none in its name.
	if [ -d "/tmp/locales/$locale.utf8" ]; then locale=$locale.utf8; fi
	cp -R --dereference --link "/tmp/locales/$locale" /usr/lib/locale
done

if [ -f "/recipes/$1/setup.sh" ]; then
	(cd "/recipes/$1" && sh setup.sh)
fi

rm -rf /recipes /var/cache/apt/archives/* /var/cache/debconf/*-old /var/lib/dpkg/*-old /tmp/* /tmp/.[!.]*
find /var/log -type f -delete
# Of the manuals, only the licences stay.
find /usr/share/doc -type f ! -name copyright -delete
# sudo's bit has no effect unless the sandbox has a writable root.
find / -xdev -type f -perm /6000 ! -path /usr/bin/sudo -exec chmod ug-s {} +
chown 1000:1000 /workspace
