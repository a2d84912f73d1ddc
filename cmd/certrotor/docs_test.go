package main

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/test/testfiles"
)

func TestEachCommandHasAnExampleAndEachFlagIsInTheManual(t *testing.T) {
	pages := map[string]string{
		"agent": "agent", "request": "agent", "status": "troubleshooting", "renew": "troubleshooting",
		"approve": "approver", "trust": "trust", "simulate": "simulate", "fleet": "fleet", "adopt": "kubeadm", "rollover": "kubeadm",
	}
	for _, cmd := range newRootCommand(func(*slog.Logger) {}).Commands() {
		if !strings.Contains(cmd.Example, "certrotor "+cmd.Name()) {
			t.Errorf("%s has no example", cmd.Name())
		}
		if page, documented := pages[cmd.Name()]; documented {
			text := string(testfiles.Read("../../docs/" + page + ".md"))
			for _, each := range append(cmd.Commands(), cmd) {
				each.Flags().VisitAll(func(flag *pflag.Flag) {
					if !strings.Contains(text, "--"+flag.Name) {
						t.Errorf("docs/%s.md lacks --%s", page, flag.Name)
					}
				})
			}
		}
	}
}

func TestEachMetricIsInTheManual(t *testing.T) {
	page := string(testfiles.Read("../../docs/monitoring.md"))
	for line := range strings.Lines(string(testfiles.Read("testdata/promised.txt"))) {
		name, isMetric := strings.CutPrefix(line, "metric certrotor_")
		if isMetric && !strings.Contains(page, "`"+strings.Fields(name)[0]+"`") {
			t.Errorf("docs/monitoring.md lacks %s", line)
		}
	}
}
