package main

import (
	"context"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestApproveRefusesBadFlags(t *testing.T) {
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(kubeconfig, []byte(`
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
contexts: [{name: c, context: {cluster: c}}]
current-context: c
`), 0o600); err != nil {
		t.Fatal(err)
	}
	// With this context, a command that accepts its flags ends before it connects.
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	const valid = "--allow-cidr=10.0.0.0/16 "
	for flags, want := range map[string]string{
		"":                                       "--allow-cidr is required",
		"--allow-cidr=":                          "--allow-cidr is required",
		"--allow-cidr=10.0.0.1":                  `"10.0.0.1" is not a range`,
		"--allow-cidr=10.0.0.0/16,":              `"" is not a range`,
		"--allow-cidr=10.0.0.0/33":               "is not a range",
		valid + "--allow-dns=":                   "it is empty",
		valid + "--allow-dns=*.example.com":      "DNS pattern `*.example.com`",
		valid + "--reserve=10.0.0.0/8":           `reserved address "10.0.0.0/8"`,
		valid + "--max-lifetime=0":               "--max-lifetime is 0",
		valid + "--max-lifetime=1m":              "less than 10m",
		valid + "--max-lifetime=1h --never-deny": "would wait for ever",
		valid + "--max-lifetime=30d":             "",
		valid + "--max-lifetime-exempt=a":        "needs --max-lifetime",
		valid + "--require-host-keys":            "need --hosts",
		valid + "--first-use":                    "need --hosts",
		valid + "--hosts --plain-kubelets=(":     "the pattern for plain kubelets",
		valid + "--hosts --first-use":            "",
		valid + "--context=other":                "--context",
		valid + "--metrics-addr=127.0.0.1":       "--metrics-addr",
		valid + "fd00::/64":                      "fd00::/64",
		valid + `--allow-dns=ip(-\d{1,3}){4}`:    "",
	} {
		root := newRootCommand(func(*slog.Logger) {})
		root.SetErr(io.Discard)
		root.SetArgs(append([]string{"approve", "--kubeconfig", kubeconfig}, strings.Fields(flags)...))
		if err := root.ExecuteContext(ended); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got the error %v, want %q", flags, err, want)
		}
	}
}
