#!/bin/sh
set -eu
mkdir -p /usr/local/lib
gcc -std=gnu17 -O2 -Wall -Wextra -Werror -fno-builtin -fno-plt -fPIC -shared -s -o /usr/local/lib/libsandpit-stdout.so stdout.c
