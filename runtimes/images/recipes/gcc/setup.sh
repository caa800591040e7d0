#!/bin/sh
set -eu
mkdir -p /usr/local/lib
gcc -std=gnu17 -O2 -Wall -Wextra -Werror -fno-builtin -fno-plt -fPIC -shared -s -o /usr/local/lib/libsandpit-stdout.so stdout.c

# Reading its first header is most of a contest program's compile time. g++ takes the first file in
# the header's .gch folder that suits its flags, and otherwise reads the header as usual.
echo "stage: precompiling the C++ library's headers"
# Four plain functions use all of <format>'s templates, which every program would then instantiate, precompiled or not.
# As templates themselves they mean the same, and cost only a program that calls them.
sed -zi 's/\[\[nodiscard\]\]\n  inline w\?string\n  vformat(/template<typename = void> &/g' "/usr/include/c++/$(gcc -dumpversion)/format"
precompile() {
	mkdir gch
	echo "#include <$2>" >first.h
	g++ -std=gnu++20 -O2 -pthread -x c++-header -o gch/profile first.h &
	g++ -std=c++17 -x c++-header -o gch/sandboxfusion first.h
	wait $!
	mv gch "$1/$2.gch"
}
precompile "/usr/include/$(gcc -print-multiarch)/c++/$(gcc -dumpversion)" bits/stdc++.h
precompile "/usr/include/c++/$(gcc -dumpversion)" iostream
