// Package secondhost tests Sandpit on the kind of host that most users have: Debian 13 with systemd, cgroup v2 and
// AppArmor, where they are not root. QEMU emulates that host, with no network device. It holds only tests.
//
// The host's clock counts instructions, so a busy machine runs out none of its time limits. Its disk is built from Debian's packages on
// first use, which needs root, and is kept in ~/.cache/sandpit/second-host. Remove that folder to take newer packages.
package secondhost
