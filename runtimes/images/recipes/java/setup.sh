#!/bin/sh
set -eu
jdk=/usr/lib/jvm/default-java
# Only jlink reads these.
rm -r "$jdk/jmods"

# JAVA_TOOL_OPTIONS is the one way to tell every JVM of its limits, and no option stops the notice that it was read.
perl -0777 -pi -e 's/\0Picked( up %s: %s\n\0)/\0\0icked$1/ or die "libjvm has no such notice\n"' "$jdk/lib/server/libjvm.so"

sed -i 's|^  <!-- localRepository$|  <localRepository>/workspace/.cache/maven</localRepository>\n  <interactiveMode>false</interactiveMode>\n&|' /etc/maven/settings.xml
install -m 644 mavenrc /etc/mavenrc

# With its classes archived, javac starts in half the time.
echo "stage: archiving the compiler's classes"
cd /tmp
cat >Sample.java <<'END'
import java.util.*;
public class Sample {
    record Pair(int a, String b) {}
    public static void main(String[] args) {
        List<Pair> pairs = new ArrayList<>(List.of(new Pair(1, "a")));
        for (var pair : pairs) System.out.println(pair + " " + pairs.stream().mapToInt(p -> p.a).sum());
    }
}
END
javac -J-XX:+UseSerialGC -J-XX:ArchiveClassesAtExit="$jdk/lib/javac.jsa" Sample.java
cat >/usr/local/bin/javac <<'END'
#!/bin/sh
exec /usr/bin/javac -J-XX:SharedArchiveFile=/usr/lib/jvm/default-java/lib/javac.jsa -J-Xlog:cds*=off -J-XX:TieredStopAtLevel=1 "$@"
END
chmod +x /usr/local/bin/javac

echo "stage: checking"
java Sample
mvn --version
test -s /etc/ssl/certs/java/cacerts
