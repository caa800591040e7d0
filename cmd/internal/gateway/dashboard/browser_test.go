package dashboard_test

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

var screenshots = flag.String("screenshots", "", "a folder for a picture of each page")

const markup = `<img src=x onerror="document.title='owned'"><b id=injected>`

type browser struct {
	t *testing.T
	// tab gives the context of one action.
	tab func() context.Context
}

// newBrowser starts a Chromium that can reach nothing but loopback.
func newBrowser(t *testing.T) browser {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.NoSandbox, chromedp.DisableGPU, chromedp.WindowSize(1280, 800),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.Flag("no-proxy-server", true),
		chromedp.WSURLReadTimeout(testenv.Patience))
	ctx, stopProcess := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stopProcess)
	ctx, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(closeTab)
	must.Succeed(t, chromedp.Do(ctx))
	return browser{t, func() context.Context {
		ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
		t.Cleanup(cancel)
		return ctx
	}}
}

func (b browser) do(actions ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	must.Succeed(b.t, chromedp.Do(b.tab(), actions...))
}

func read[T any](b browser, action chromedp.Action[T]) T {
	b.t.Helper()
	value, err := chromedp.Run(b.tab(), action)
	must.Succeed(b.t, err)
	return value
}

func (b browser) click(selector string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

// await waits, across any loads of the page, until an element's text holds want.
func (b browser) await(selector, want string) {
	b.t.Helper()
	var text string
	var err error
	script := fmt.Sprintf(`document.readyState == "complete" && document.querySelector(%q)?.textContent || ""`, selector)
	for end := time.Now().Add(testenv.Patience); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		if text, err = chromedp.Run(b.tab(), chromedp.Evaluate[string](script)); err == nil && strings.Contains(text, want) {
			return
		}
	}
	b.t.Fatalf("%s holds %q, want %q; %v", selector, text, want, err)
}

// inspect fails if a job's text became markup, or the page took anything from elsewhere.
func (b browser) inspect(name string) {
	b.t.Helper()
	strays := read(b, chromedp.Evaluate[int](`document.querySelectorAll("#injected, main img:not(.display)").length +
		performance.getEntriesByType("resource").filter((r) => !r.name.startsWith(location.origin)).length`))
	if strays > 0 {
		b.t.Fatalf("%s has %d elements or resources that are not ours", name, strays)
	}
	if *screenshots != "" {
		picture := read(b, chromedp.FullScreenshot(100))
		must.Succeed(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), picture, 0o600))
	}
}

func TestAnOperatorInChromium(t *testing.T) {
	t.Parallel()
	s, b := newSite(t), newBrowser(t)
	b.do(chromedp.Navigate(s.url + "/limits"))
	b.inspect("login")
	b.do(chromedp.SetValue(chromedp.CSS("[name=token]"), s.secret))
	b.click("#login")
	b.await("main", "No job hit a limit")
	b.inspect("limits-empty")
	for name, path := range map[string]string{"overview-empty": "/", "history-empty": "/jobs"} {
		b.do(chromedp.Navigate(s.url + path))
		b.inspect(name)
	}

	// The page is open before the job starts, so all of its output has to arrive live.
	ticking := s.Start(t, jobs.Job{
		ID: "ticking", Language: "bash", Labels: map[string]string{"team": "clocks"}, Limits: jobs.Limits{TimeoutS: 300},
		Code: "cat note\nfor ((i = 1; ; i++)); do echo tick $i; sleep 1; done", Files: []jobs.File{{Path: "note", Content: markup + "\n"}},
	})
	b.do(chromedp.Navigate(s.url + "/queues/default"))
	b.inspect("queue")
	b.click("a.id")
	b.await("#status", "queued")
	testenv.Image(t, "bash")
	s.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 2, Warm: []string{"bash"}, ID: "worker-1", Version: "test"})
	b.await("#live", markup+"\ntick 1\ntick 2\n")
	b.await("#status", "running")
	b.inspect("job-running")

	must.Succeed(t, s.Store.AddSampleHistory(t.Context(), 0, 1500, time.Now(), 3*time.Second))
	b.do(chromedp.Navigate(s.url+"/jobs"), chromedp.SetValue(chromedp.CSS("[name=label]"), "clocks"))
	b.click("#search")
	b.await("[role=alert]", "label: must be name=value")
	b.do(chromedp.SetValue(chromedp.CSS("[name=label]"), "team=clocks"), chromedp.SetValue(chromedp.CSS("[name=status]"), "running"))
	b.click("#search")
	b.await("tbody tr:only-child", "ticking")
	b.click("a.id")
	b.await("#live", "tick 2\n")
	b.click("#cancel")
	b.await("#status", "cancelled")
	if result := ticking(); result.Status != jobs.StatusCancelled {
		t.Fatalf("the job ended as %s", result.Status)
	}

	// A page that is left alone turns into the result by itself. No worker serves this queue.
	s.Start(t, jobs.Job{Queue: "batch", ID: "watched", Language: "bash", Code: ":"})
	b.do(chromedp.Navigate(s.url + "/jobs/batch/watched"))
	b.await("#status", "queued")
	must.Succeed(t, s.Broker.Cancel(t.Context(), "batch", "watched"))
	testenv.Eventually(t, "the cancel is settled", func() bool {
		settled, err := s.Ledger.SettleCancels(t.Context(), "batch")
		return err == nil && len(settled) == 1
	})
	b.await("#output", "No output.")

	s.Run(t, jobs.Job{
		ID: "markup", Language: "bash", Labels: map[string]string{"note": markup}, Env: map[string]string{"API_KEY": "hunter2"},
		Files: []jobs.File{{Path: markup, Content: "</pre>" + markup}}, Artifacts: []string{"*"},
		Steps: []jobs.Step{{Name: "list", Command: jobs.Command{Shell: "ls"}}, {Command: jobs.Command{Shell: "cat ./*; ls >&2; exit 3"}}},
	})
	b.do(chromedp.Navigate(s.url + "/jobs/default/markup"))
	for _, part := range []string{"#output pre", "#output .stderr", "#labels", "#input summary", "#artifacts a"} {
		b.await(part, markup)
	}
	b.inspect("job-finished")
	download := read(b, chromedp.Evaluate[string](`document.querySelector("#artifacts a").getAttribute("href")`))
	if file := s.get(t, download).want(http.StatusOK, "</pre>"+markup); !strings.HasPrefix(file.header.Get("Content-Disposition"), "attachment") {
		t.Errorf("an artifact is served with %v", file.header)
	}
	s.get(t, "/jobs/default/markup").want(http.StatusOK, "API_KEY").without("hunter2")
	b.click("#replay")
	b.await("#original", "markup")
	b.await("#output pre.stderr", markup)
	b.await("#token", strings.Split(s.secret, "_")[1])

	for _, page := range [][3]string{{"history", "/jobs", markup}, {"limits", "/limits", "limits.memory_mb"}, {"overview", "/", "of 2 slots"}} {
		b.do(chromedp.Navigate(s.url + page[1]))
		b.await("main", page[2])
		b.inspect(page[0])
	}

	s.addUsage(t, 500)
	b.click("header a[href='/usage']")
	b.await("#token", markup)
	b.inspect("usage")
	b.click("#queue tbody a")
	b.await("h1", "Usage of team-0")
	b.inspect("usage-queue")
	b.do(chromedp.Navigate(s.url + "/usage?days=1&by=jobs"))
	b.inspect("usage-today")
	b.do(chromedp.EmulateViewport(375, 700), chromedp.Navigate(s.url+"/usage?days=7"))
	b.inspect("usage-narrow")
	if width := read(b, chromedp.Evaluate[int](`document.documentElement.scrollWidth`)); width > 375 {
		t.Errorf("on a phone, the page of usage is %d pixels wide", width)
	}
	b.do(chromedp.EmulateViewport(1280, 800))

	s.addSandboxes(t, 3)
	b.click("header a[href='/sandboxes']")
	b.await("tbody", markup)
	b.inspect("sandboxes")
	b.click("a.id[title=agent]")
	b.await("#commands", markup)
	b.inspect("sandbox")
	b.click("#commands a.id")
	b.await("#displays", markup)
	if width := read(b, chromedp.Evaluate[int](`document.querySelector("img.display").naturalWidth`)); width != pictureWidth {
		t.Errorf("the display's picture is %d pixels wide", width)
	}
	b.inspect("job-displays")
	b.click("#logout")
	b.await("h1", "Log in")
	b.do(chromedp.Navigate(s.url))
	b.await("h1", "Log in")
}
