package main

import (
	"cmp"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

var update = flag.Bool("update", false, "write docs/reference.md and the man page")

func allCommands() (all []*cobra.Command) {
	var add func(cmd *cobra.Command)
	add = func(cmd *cobra.Command) {
		all = append(all, cmd)
		for _, sub := range cmd.Commands() {
			add(sub)
		}
	}
	add(newRootCommand(func(*slog.Logger) {}))
	return all
}

// describeFlag returns a flag as it is typed, and its meaning.
func describeFlag(f *pflag.Flag) (typed, meaning string) {
	value, meaning := pflag.UnquoteUsage(f)
	typed = strings.TrimSpace("--" + f.Name + " " + strings.ToUpper(value))
	if f.Shorthand != "" {
		typed = "-" + f.Shorthand + ", " + typed
	}
	if !slices.Contains([]string{"", "false", "[]", "0"}, f.DefValue) {
		meaning += " (default: " + f.DefValue + ")"
	}
	return typed, meaning
}

func reference(t *testing.T) string {
	var page strings.Builder
	page.WriteString(`# Reference

` + "`make reference`" + ` writes this page from the code. ` + "`certrotor help COMMAND`" + ` adds examples.

Each flag is also a variable: ` + "`--cert-dir` is `CERTROTOR_CERT_DIR`" + `. The command line beats the environment, which beats
[the configuration file](agent.md#one-process-for-a-host). In that file, each flag of ` + "`agent`" + ` is a key of the top level. Those of
` + "`request` and `trust` are the keys of an entry in `certificates` and `trust`, but for `once`, `timeout` and `metrics-addr`" + `.
A duration takes the units ` + "`s`, `m`, `h` and `d`" + `.
`)
	described := map[string]string{}
	for _, cmd := range allCommands() {
		fmt.Fprintf(&page, "\n## %s\n\n%s.\n", cmd.CommandPath(), cmd.Short)
		lines, shared := "", map[string][]string{}
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			typed, meaning := describeFlag(f)
			if first, repeated := described[typed+meaning]; repeated {
				shared[first] = append(shared[first], "`--"+f.Name+"`")
				return
			}
			described[typed+meaning] = strings.TrimPrefix(cmd.CommandPath(), "certrotor ")
			lines += fmt.Sprintf("- `%s`: %s\n", typed, meaning)
		})
		for _, first := range slices.Sorted(maps.Keys(shared)) {
			lines += fmt.Sprintf("- As for `%s`: %s\n", first, strings.Join(shared[first], ", "))
		}
		if lines != "" {
			page.WriteString("\n" + lines)
		}
	}
	page.WriteString("\n## Metrics\n\nEach name starts with `certrotor_`. Those of a custom signer's approver also have the label `signer`.\n" +
		"An adopted control-plane host also has `kubeadm_expiry_timestamp_seconds{file}`.\n\n")
	var lines []string
	parts := regexp.MustCompile(`fqName: "certrotor_(\w+)", help: "(.*?)", (?:unit: "[^"]*", )?constLabels: \{(\w*).*variableLabels: \{(.*)\}\}`)
	for desc := range describe(allCollectors(t)...) {
		found := parts.FindStringSubmatch(desc.String())
		labels := strings.TrimSuffix("{"+strings.Trim(found[3]+","+found[4], ",")+"}", "{}")
		lines = append(lines, fmt.Sprintf("- `%s%s`: %s\n", found[1], labels, found[2]))
	}
	slices.Sort(lines)
	return page.String() + strings.Join(slices.Compact(lines), "")
}

func describe(collectors ...prometheus.Collector) <-chan *prometheus.Desc {
	descs := make(chan *prometheus.Desc, 1000)
	defer close(descs)
	for _, collector := range collectors {
		collector.Describe(descs)
	}
	return descs
}

func manPage() string {
	escape := func(text string) string {
		return regexp.MustCompile(`(?m)^([.'])`).ReplaceAllString(strings.NewReplacer(`\`, `\e`, "-", `\-`).Replace(text), `\&$1`)
	}
	page := ".\\\" \"make reference\" writes this page from the code.\n.TH CERTROTOR 1\n.SH NAME\ncertrotor \\- keep a host's certificates valid through the Kubernetes CSR API\n" +
		".SH SYNOPSIS\n.B certrotor\n.I command\n.RI [ flags ]\n.SH COMMANDS\n.ad l\n"
	for _, cmd := range allCommands() {
		page += ".SS \"" + escape(cmd.CommandPath()) + "\"\n"
		for paragraph := range strings.SplitSeq(cmp.Or(cmd.Long, cmd.Short+"."), "\n\n") {
			page += ".PP\n" + escape(paragraph) + "\n"
		}
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			typed, meaning := describeFlag(f)
			page += ".TP\n.B " + escape(typed) + "\n" + escape(meaning) + "\n"
		})
	}
	return page + ".SH FILES\n.TP\n.I /etc/certrotor/config.yaml\nThe settings of certrotor.service.\n.TP\n.I /etc/default/certrotor\n" +
		"Environment variables, which beat those settings.\n.TP\n.I /var/lib/certrotor\nCertificates and keys.\n"
}

func TestTheReferenceIsCurrent(t *testing.T) {
	for path, want := range map[string]string{"../../docs/reference.md": reference(t), "../../deploy/package/certrotor.1": manPage()} {
		if *update {
			testpki.Must(0, os.WriteFile(path, []byte(want), 0o644))
		} else if string(testfiles.Read(path)) != want {
			t.Errorf("%s is stale; run: make reference", filepath.Base(path))
		}
	}
}

func TestEachCommandHasAnExample(t *testing.T) {
	for _, cmd := range newRootCommand(func(*slog.Logger) {}).Commands() {
		if !strings.Contains(cmd.Example, "certrotor "+cmd.Name()) {
			t.Errorf("%s has no example", cmd.Name())
		}
	}
}

func manualPages() []string {
	return append(testpki.Must(filepath.Glob("../../*.md")), testpki.Must(filepath.Glob("../../docs/*.md"))...)
}

func TestEachLinkOfTheManualLeadsSomewhere(t *testing.T) {
	for _, page := range manualPages() {
		for _, link := range regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(string(testfiles.Read(page)), -1) {
			target, err := os.ReadFile(filepath.Join(filepath.Dir(page), cmp.Or(link[1], filepath.Base(page))))
			anchors := []string{""}
			for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(strings.ToLower(string(target)), -1) {
				anchors = append(anchors, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(heading[1], ""), " ", "-"))
			}
			if err != nil || !slices.Contains(anchors, link[2]) {
				t.Errorf("%s links to %s#%s", page, link[1], link[2])
			}
		}
	}
}

func TestEachFlagInTheManualsCommandsExists(t *testing.T) {
	for _, page := range manualPages() {
		for _, line := range regexp.MustCompile("(?m)(?:^|`|\\$ )certrotor ([a-z][^`|#\n]*)").FindAllStringSubmatch(string(testfiles.Read(page)), -1) {
			words := strings.Fields(line[1])
			cmd, _, _ := newRootCommand(func(*slog.Logger) {}).Find(words)
			for _, word := range words {
				if name, isFlag := strings.CutPrefix(strings.Split(word, "=")[0], "--"); isFlag && name != "help" && cmd.Flag(name) == nil {
					t.Errorf("%s: certrotor %s has no --%s", page, line[1], name)
				}
			}
		}
	}
}

func TestEachAlertLeadsToARunbookOrToTroubleshooting(t *testing.T) {
	page := string(testfiles.Read("../../docs/monitoring.md"))
	for _, file := range []string{"alerts.yaml", "fleet.yaml"} {
		for _, alert := range regexp.MustCompile(`alert: Certrotor(\w+)`).FindAllStringSubmatch(string(testfiles.Read("../../deploy/prometheus/"+file)), -1) {
			if !regexp.MustCompile("`" + alert[1] + "`.*\\]\\((runbooks|troubleshooting)\\.md#").MatchString(page) {
				t.Errorf("docs/monitoring.md has no link for %s", alert[1])
			}
		}
	}
}
