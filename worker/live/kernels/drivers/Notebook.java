import java.io.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.time.Duration;
import java.util.*;
import jdk.jshell.*;

/** Runs cells in a JShell that shares this process. */
public class Notebook {
    static final OutputStream OUT = new FileOutputStream(FileDescriptor.out), ERR = new FileOutputStream(FileDescriptor.err);
    static final JShell SHELL = JShell.builder().executionEngine("local").build();
    static String token;
    static int count;
    static volatile boolean interrupted;

    public static void main(String[] arguments) throws IOException {
        Files.delete(Path.of(arguments[0]));
        token = arguments[1];
        var requests = new BufferedReader(new InputStreamReader(new FileInputStream(FileDescriptor.in)));
        // Java cannot change its environment, so a cell's variables are properties. The others are too, to be found in one place.
        System.getenv().forEach(System.getProperties()::putIfAbsent);
        sun.misc.Signal.handle(new sun.misc.Signal("INT"), signal -> {
            interrupted = true;
            SHELL.stop();
        });
        for (var name : "io math nio.file util util.concurrent util.function util.regex util.stream".split(" ")) {
            SHELL.eval("import java." + name + ".*;");
        }
        for (String line; (line = requests.readLine()) != null; ) {
            var words = line.split(" ");
            if (words[0].equals("hello")) {
                interrupted = false;
                send(ERR, "B", "\"id\":" + quoted(words[1]));
                send(OUT, "B", String.format(Locale.ROOT, "\"id\":%s,\"count\":%d,\"pid\":%d,%s,\"before\":%s",
                    quoted(words[1]), count + 1, ProcessHandle.current().pid(), cpu(), quoted(String.join(" ", new File("/proc").list()))));
                continue;
            }
            var end = run(Arrays.stream(words).skip(2).map(word -> new String(HexFormat.of().parseHex(word.substring(1)), StandardCharsets.UTF_8)).toList());
            send(ERR, "E", "");
            send(OUT, "E", end + "," + cpu());
        }
        System.exit(0);
    }

    /** The request has the folder, the file for stdin, the code, and then each variable's name and value. */
    static String run(List<String> request) throws IOException {
        var folder = request.get(0);
        if (!folder.isEmpty() && !new File(folder).getCanonicalFile().equals(new File("").getCanonicalFile())) {
            return "\"refused\":\"Java cannot change its folder; use another context\"";
        }
        count++;
        var before = new HashMap<String, String>();
        for (int i = 3; i < request.size(); i += 2) {
            before.put(request.get(i), System.setProperty(request.get(i), request.get(i + 1)));
        }
        try (var stdin = new FileInputStream(request.get(1))) {
            System.setIn(stdin);
            return evaluate(request.get(2));
        } finally {
            before.forEach((name, value) -> System.getProperties().compute(name, (key, lent) -> value));
        }
    }

    static String evaluate(String code) throws IOException {
        String value = null;
        while (!code.isBlank() && !interrupted) {
            var next = SHELL.sourceCodeAnalysis().analyzeCompletion(code);
            if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY) {
                break;
            }
            var whole = next.completeness().isComplete();
            var events = SHELL.eval(whole ? next.source() : code);
            code = whole ? next.remaining() : "";
            if (events.isEmpty()) {
                continue;
            }
            var event = events.get(0);
            if (event.status() == Snippet.Status.REJECTED) {
                return failure("CompilationError", String.join("\n", SHELL.diagnostics(event.snippet()).map(found -> found.getMessage(null)).toList()));
            } else if (event.exception() instanceof EvalException thrown) {
                return failure(thrown.getExceptionClassName(), Objects.toString(thrown.getMessage(), ""));
            } else if (event.exception() != null) {
                return failure("CompilationError", event.exception().getMessage());
            }
            var kind = event.snippet().subKind();
            value = kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND || kind == Snippet.SubKind.VAR_VALUE_SUBKIND ? event.value() : null;
        }
        if (interrupted) {
            return failure("java.lang.InterruptedException", "the cell was interrupted");
        }
        if (value != null) {
            send(OUT, "V", "\"text/plain\":" + quoted(value));
        }
        return "\"exit\":0";
    }

    static String failure(String name, String value) {
        return "\"exit\":1,\"name\":" + quoted(name) + ",\"value\":" + quoted(value) + ",\"traceback\":" + quoted(name + ": " + value + "\n");
    }

    static String cpu() {
        return "\"cpu_ms\":" + ProcessHandle.current().info().totalCpuDuration().orElse(Duration.ZERO).toMillis();
    }

    /** The JSON is all ASCII, so that a frame can end anywhere. */
    static String quoted(String text) {
        var json = new StringBuilder("\"");
        for (char letter : text.toCharArray()) {
            json.append(letter < ' ' || letter > '~' || letter == '"' || letter == '\\' ? "\\" + "u" + HexFormat.of().toHexDigits(letter) : letter);
        }
        return json + "\"";
    }

    static void send(OutputStream to, String kind, String fields) throws IOException {
        System.out.flush();
        System.err.flush();
        var body = "{" + fields + "}";
        for (int start = 0, end; start < body.length(); start = end) {
            end = Math.min(start + 4000, body.length());
            to.write(("\036" + token + (start == 0 ? kind : "+") + body.substring(start, end) + (end < body.length() ? "\037" : "\n")).getBytes());
        }
    }
}
