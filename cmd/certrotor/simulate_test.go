package main

import (
	"log/slog"
	"os"
	"strings"
	"testing"
)

func runSimulate(flags string) (string, error) {
	var out strings.Builder
	root := newRootCommand(func(*slog.Logger) {})
	root.SetOut(&out)
	root.SetArgs(strings.Fields("simulate " + flags))
	err := root.Execute()
	return out.String(), err
}

func TestSimulateDrawsWhatTheDocsShow(t *testing.T) {
	read := func(name string) string {
		data, err := os.ReadFile("../../docs/" + name)
		if err != nil {
			t.Fatal(err)
		}
		return strings.ReplaceAll(string(data), "\r\n", "\n")
	}
	const picture = "--generations 3 --restart-at 24d -o svg"
	if got, err := runSimulate(picture); err != nil || got != read("fleet.svg") || !strings.Contains(read("performance.md"), picture) {
		t.Errorf("run certrotor simulate %s >docs/fleet.svg, and name that command in performance.md (error: %v)", picture, err)
	}
}

func TestSimulateTakesEveryFlag(t *testing.T) {
	got, err := runSimulate("--nodes 7 --lifetime 2d12h --threshold 0.3 --spread 0.05 --generations 4 " +
		"--restart-at 90m --outage-at 1d --outage-for 6h --seed 9 --output json")
	const want = `{"scenario":{"nodes":7,"lifetimeHours":60,"threshold":0.3,"spread":0.05,"generations":4,` +
		`"restartAtHour":1.5,"outageAtHour":24,"outageHours":6,"seed":9},`
	if err != nil || !strings.HasPrefix(got, want) {
		t.Errorf("got the error %v and %s", err, got)
	}
}

func TestSimulateRefusesBadFlags(t *testing.T) {
	for flags, want := range map[string]string{
		"--lifetime 30":            "write a duration as 30d",
		"--nodes 1000000000":       "give 1 to 100000",
		"--outage-at 24d":          "a start and a length",
		"--outage-for 6h":          "a start and a length",
		"--threshold 0 --spread 0": "--threshold is 0",
		"-o fleet.svg":             "use text, svg or json",
		"6000":                     "6000",
	} {
		if out, err := runSimulate(flags); err == nil || !strings.Contains(err.Error(), want) || out != "" {
			t.Errorf("%s: got the error %v and the output %q, want only %q", flags, err, out, want)
		}
	}
}
