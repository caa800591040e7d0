#!/bin/sh
set -eu
# Java's programs find their libraries through /proc, which a worker in a container cannot mount here.
echo /usr/lib/jvm/default-java/lib >/etc/ld.so.conf.d/java.conf
ldconfig
