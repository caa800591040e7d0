# Writes dpkg's database for the packages that unpack.sh has unpacked, as `dpkg --unpack` would have.
use strict;
use warnings;

my $database = '/var/lib/dpkg';

sub slurp { open my $file, '<', $_[0] or return ''; local $/; return <$file> }
sub append { open my $file, '>>', $_[0] or die "$_[0]: $!"; print $file $_[1]; close $file or die "$_[0]: $!" }

# The database so far has one package, which stands in for the omitted ones. It goes, and so do the
# dependencies on them. apt then finds nothing broken, and still installs one for a later package that needs it.
my %omitted = map { $_ => 1 } slurp("$database/status") =~ /(\S+) \(=/g;
unlink "$database/status";
sub without_omitted {
	my ($field, $list) = @_;
	my @kept = grep { !grep { $omitted{$_} } /(?:^|\| )([^\s:]+)/g } split /, /, $list;
	return @kept ? "$field: " . join(', ', @kept) . "\n" : '';
}

mkdir "$database/$_" for qw(info triggers updates);
append("$database/info/format", "1\n");
append("$database/triggers/Unincorp", '');
for my $dir (glob '/recipes/packages/*') {
	my $control = slurp("$dir/control");
	my ($name) = $control =~ /^Package: (.*)/m;
	$name .= ':' . ($control =~ /^Architecture: (.*)/m)[0] if $control =~ /^Multi-Arch: same/m;
	$control =~ s/^((?:Pre-)?Depends): (.*)\n/without_omitted($1, $2)/gme;

	# The recipes do the work of ca-certificates and of Python's packages, whose scripts take longer than all the rest.
	my $to_configure = -e "$dir/postinst" && $name ne 'ca-certificates' && slurp("$dir/postinst") !~ /py3compile|py_compile/;
	$control .= 'Status: install ok ' . ($to_configure ? 'unpacked' : 'installed') . "\n";
	if (my @files = slurp("$dir/conffiles") =~ m{^(/.*)}gm) {
		open my $sums, '-|', 'md5sum', @files or die "md5sum: $!";
		$control .= join '', "Conffiles:\n", map { s/(\S+)  (.*)/ $2 $1/r } <$sums>;
	}
	append("$database/status", "$control\n");

	for (split /\n/, slurp("$dir/triggers")) {
		my ($kind, $trigger) = /^\s*interest(\S*)\s+(\S+)/ or next;
		my $listener = $name . ($kind eq '-noawait' ? '/noawait' : '');
		if ($trigger =~ m{^/}) { append("$database/triggers/File", "$trigger $listener\n") }
		else { append("$database/triggers/$trigger", "$listener\n") }
	}

	append("$database/info/$name.list", slurp("$dir/list") =~ s{^\.|/$}{}gmr =~ s{^\n}{/.\n}r);
	unlink "$dir/control", "$dir/list";
	rename $_, "$database/info/$name." . s{.*/}{}r or die "$_: $!" for glob "$dir/*";
}
