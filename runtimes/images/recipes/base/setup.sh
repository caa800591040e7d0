#!/bin/sh
# Runs as root inside the unpacked image. $1 names the recipe.
set -eu
umask 022
export LANG=C.UTF-8 HOME=/tmp/build-home
mkdir -p "$HOME" /usr/local/bin /workspace /caches
exec >&2

echo "stage: setting up"
cat >/etc/passwd <<'END'
root:x:0:0:root:/root:/usr/sbin/nologin
sandpit:x:1000:1000:Sandpit:/tmp/home:/bin/bash
nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin
END
printf '%s\n' root:x:0: sandpit:x:1000: nogroup:x:65534: >/etc/group
printf '%s\n' 'passwd: files' 'group: files' 'hosts: files dns' >/etc/nsswitch.conf
printf '%s\n' '127.0.0.1 localhost sandpit' '::1 localhost' >/etc/hosts
rm -f /etc/hostname /etc/resolv.conf
echo sandpit >/etc/hostname
: >/etc/resolv.conf
ln -sf /usr/share/zoneinfo/Etc/UTC /etc/localtime
ln -sf /proc/mounts /etc/mtab

# Debian's alternatives.
for pair in awk=mawk which=which.debianutils cc=gcc c++=g++ c89=c89-gcc c99=c99-gcc; do
	if [ -e "/usr/bin/${pair#*=}" ]; then ln -sf "${pair#*=}" "/usr/bin/${pair%=*}"; fi
done
for dir in /usr/lib/*/openblas-pthread; do
	if [ -d "$dir" ]; then echo "$dir" >/etc/ld.so.conf.d/openblas.conf; fi
done
ldconfig

cat /usr/share/ca-certificates/mozilla/*.crt >/etc/ssl/certs/ca-certificates.crt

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

# Nothing of the host's apt set-up stays, and of the manuals only the licences.
rm -rf /recipes /etc/apt /var/cache/apt /var/lib/apt /var/lib/dpkg /var/log/* /tmp/* /tmp/.[!.]* \
	/usr/share/man /usr/share/info /usr/share/locale /usr/share/lintian /usr/share/bash-completion
find /usr/share/doc -type f ! -name copyright -delete
find / -xdev -type f -perm /6000 -exec chmod ug-s {} +
chown 1000:1000 /workspace
