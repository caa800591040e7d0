// Package secondhost tests Sandpit on the kind of host that most users have: Debian 13 with systemd, cgroup v2 and
// AppArmor, where they are not root. QEMU emulates that host, with no network device. It holds only tests.
package secondhost
