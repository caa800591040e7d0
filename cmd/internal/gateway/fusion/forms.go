package fusion

import (
	"crypto/rand"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// testForms are SandboxFusion's languages that run tests in another language. The file's name follows the command.
var testForms = map[string]struct {
	language, file string
	command        []string
	kind           jobs.Kind
}{
	"pytest": {"python", "main.py", []string{"python3", "-m", "pytest", "-p", "no:cacheprovider"}, jobs.KindRun},
	// With no kind, this is detected as a build that also runs: it gets a build's memory, and run_timeout.
	"go_test": {"go", "main_test.go", []string{"go", "test"}, ""},
}

var defaultPolicy = sync.OnceValue(plan.DefaultPolicy)

// fit makes the job run as SandboxFusion would run it, as far as all of the offers allow.
func fit(job *jobs.Job, offers []plan.Offer) {
	if fitJUnit(job, offers) {
		return
	}
	form, isTest := testForms[strings.ToLower(job.Language)]
	if isTest {
		job.Language = form.language
	}
	profile := raiseLimits(job, offers)
	switch {
	case isTest:
		job.Kind, job.Command = form.kind, jobs.Command{Argv: append(slices.Clone(form.command), saveAsFile(job, form.file))}
	case !profile.RunCodeBuild.IsZero():
		job.Kind, job.Steps = "", []jobs.Step{
			{Name: string(jobs.KindBuild), Kind: jobs.KindBuild, Command: profile.RunCodeBuild},
			{Name: string(jobs.KindRun), Kind: jobs.KindRun, Command: profile.RunOn("")},
		}
	case profile.Build.IsZero() && hasFile(job, profile.Main) && slices.Contains(profile.Run.Argv, profile.Main):
		// SandboxFusion gives the code a random name, so it may well import a file that is named like our main file.
		job.Command = jobs.Command{Argv: slices.Clone(profile.Run.Argv)}
		job.Command.Argv[slices.Index(profile.Run.Argv, profile.Main)] = saveAsFile(job, profile.Main)
	}
}

// junitPath is the class path of a junit request. Its first jar names the rest of JUnit.
const junitPath = `"/usr/share/java/junit-platform-console-standalone.jar:.$(find . -name '*.jar' -printf :%p)"`

// publicClass is as simple as SandboxFusion's search, so that the same programs compile.
var publicClass = regexp.MustCompile(`\bpublic\s+(?:abstract\s+|final\s+)?class\s+(\w+)`)

// fitJUnit fits a junit request, unless an operator has a profile of that name, or a java that may lack JUnit.
func fitJUnit(job *jobs.Job, offers []plan.Offer) bool {
	isOperators := func(offer plan.Offer) bool {
		_, hasOwn := offer.Profiles.Find("junit")
		java, offered := offer.Profiles.Find("java")
		return hasOwn || offered && !strings.HasPrefix(offer.Profiles[java].Image, "sandpit/java:")
	}
	if !strings.EqualFold(job.Language, "junit") || slices.ContainsFunc(offers, isOperators) {
		return false
	}
	job.Language, job.Kind = "java", ""
	raiseLimits(job, offers)
	// The tests may all be among the files.
	if strings.TrimSpace(job.Code) != "" {
		name := "Main.java"
		if found := publicClass.FindStringSubmatch(job.Code); found != nil {
			name = found[1] + ".java"
		}
		job.Files = slices.DeleteFunc(job.Files, func(file jobs.File) bool { return file.Path == name })
		saveAsFile(job, name)
	}
	job.Code, job.Steps = "", []jobs.Step{
		{Name: string(jobs.KindBuild), Kind: jobs.KindBuild, Command: jobs.Command{Shell: "javac -cp " + junitPath + " *.java"}},
		{Name: string(jobs.KindRun), Kind: jobs.KindRun, Command: jobs.Command{
			Shell: "java -cp " + junitPath + " org.junit.platform.console.ConsoleLauncher --scan-class-path .",
		}},
	}
	return true
}

// raiseLimits gives the program a whole CPU and all the output that it may have. It returns the language's
// profile, which has a RunCodeBuild only if every worker is known to have that one.
func raiseLimits(job *jobs.Job, offers []plan.Offer) (common languages.Profile) {
	known := len(offers) > 0
	if !known {
		offers = []plan.Offer{{Policy: defaultPolicy()}}
	}
	first := true
	for _, offer := range offers {
		name, offered := offer.Profiles.Find(job.Language)
		if !offered {
			continue
		}
		profile := offer.Profiles[name]
		cpus := min(max(plan.Overlay(offer.Limits, profile.Limits).CPUs, 1), offer.MaxLimits.CPUs)
		if offer.CPUs > 0 {
			cpus = min(cpus, float64(offer.CPUs))
		}
		if first {
			first, common, job.Limits.CPUs, job.Limits.OutputBytes = false, profile, cpus, offer.MaxLimits.OutputBytes
		}
		job.Limits.CPUs, job.Limits.OutputBytes = min(job.Limits.CPUs, cpus), min(job.Limits.OutputBytes, offer.MaxLimits.OutputBytes)
		if !known || !reflect.DeepEqual(common.RunCodeBuild, profile.RunCodeBuild) {
			common.RunCodeBuild = jobs.Command{}
		}
	}
	return common
}

func hasFile(job *jobs.Job, name string) bool {
	return slices.ContainsFunc(job.Files, func(file jobs.File) bool { return file.Path == name })
}

// saveAsFile moves the job's code among its files, under a name like this one that none of them has.
func saveAsFile(job *jobs.Job, name string) string {
	if hasFile(job, name) {
		name = "tmp" + strings.ToLower(rand.Text()[:8]) + "_" + name
	}
	job.Files, job.Code = append(job.Files, jobs.File{Path: name, Content: languages.CleanSource(job.Code)}), ""
	return name
}

// reservedMB is about what a worker sets aside for the job. An error says that none would take it.
func reservedMB(job jobs.Job, offers []plan.Offer) (mb int, err error) {
	for _, offer := range offers {
		var planned plan.Plan
		if planned, err = plan.Make(job, offer); err == nil {
			for _, step := range planned.Steps {
				mb = max(mb, step.Limits.MemoryMB+step.Limits.DiskMB+step.OutputMB())
			}
			return mb, nil
		}
	}
	return 0, err
}
