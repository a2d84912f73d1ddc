package main

import (
	"fmt"
	"io"
	"log/slog"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/test/testfiles"
)

func TestWhatPeopleTypeMeansWhatTheyMeantOrIsRefused(t *testing.T) {
	t.Chdir(t.TempDir())
	testfiles.Write("bootstrap", []byte(`{clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}], users: [{name: u, user: {token: t}}],
  contexts: [{name: c, context: {cluster: c, user: u}}], current-context: c}`))
	const out, entry = "out-dir: out\nout-mode: ", "certificates: [{name: a, signer: a.test/b, usage: server auth, dns: a, kubeconfig: bootstrap, "
	for text, want := range map[string]string{
		out + "416": "would be 0640", out + "420": "would be 0644", out + "384": "would be 0600", out + "256": "would be 0400",
		out + "288": "would be 0440", out + "511": "would be 0777", out + "0666": "everyone replace", out + "666": "everyone replace",
		out + "640": "", out + "0640": "", out + "0o640": "", out + "400": "", out + "440": "", out + "644": "", out + "0604": "",

		"out-dir: ~/pki": "expands the ~", "out-dir: $HOME/pki": "expands the $HOME", "pid-file: /run/${USER}.pid": "expands the ${USER",
		`out-dir: '%TEMP%\a'`: "expands the %TEMP%", "host-key: ~/key": "expands", "key-type: tpm:~/socket": "expands", "ca-from: file:~/ca": "expands",
		"trust: [{from: 'file:a', to: 'file:~/b'}]": "expands", entry + "cert-dir: ~/a}]": "expands",
		"out-dir: ./~": "", "out-dir: a~/b$/c": "", "exec: echo ~ $HOME": "",

		"exec: [systemctl, reload, nginx]": "words of one", "exec: [/usr/sbin/nginx, -s reload]": "words of one",
		"exec: [sh, -c, 'echo a']": "words of one", "exec: [touch, /no/such/file]": "words of one", "exec: [pkill, sh]": "words of one",
		"exec: [/bin/sh, /bin/true]": "words of one", "exec: [/bin/cp, /no/a, /no/b]": "words of one",
		"exec: [echo a, sync]": "", "exec: [sync, echo a]": "", "exec: [/opt/first, /opt/second]": "", "exec: [sync]": "",

		"metrics-addr: 8080": "missing port", "metrics-addr: ':80800'": "invalid port", "serve: 'localhost:no-such-port'": "no-such-port",
		"metrics-addr: http://127.0.0.1:8080": "too many colons", "serve: 192.0.2.1:8443": "of this machine",
		"serve: 127.0.0.1:8443\nmetrics-addr: ':8443'": "has that port", "serve: localhost:8443\n" + entry + "serve: '127.0.0.1:8443'}]": "has that port",
		"serve: 127.0.0.1:8443\nmetrics-addr: 127.0.0.1:8080": "", "serve: 127.0.0.1:0\nmetrics-addr: 127.0.0.1:0": "",

		"timeout: 1d\nhook-timeout: 1d\nlifetime: 30d\ntrust: [{from: 'file:a', to: 'file:b', overlap: 30d}]": "",
	} {
		testfiles.Write("config.yaml", []byte("cert-dir: pki\nnode-name: n1\nbootstrap-kubeconfig: bootstrap\n"+text))
		root := newRootCommand(func(*slog.Logger) {})
		root.SetOut(io.Discard)
		root.SetArgs([]string{"agent", "--config", "config.yaml", "--check"})
		if err := root.ExecuteContext(t.Context()); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got the error %v, want %q", text, err, want)
		}
	}
}

func TestEveryDurationFlagTakesDays(t *testing.T) {
	var visit func(*cobra.Command)
	var found int
	visit = func(cmd *cobra.Command) {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if flag.Value.Type() != "duration" {
				return
			}
			found++
			if err := flag.Value.Set("30d"); err != nil {
				t.Errorf("%s --%s: %v", cmd.CommandPath(), flag.Name, err)
			}
		})
		for _, sub := range cmd.Commands() {
			visit(sub)
		}
	}
	if visit(newRootCommand(func(*slog.Logger) {})); found == 0 {
		t.Error("there is no duration flag")
	}
}

func TestAConfigFilePastALimitIsRefusedInOneLine(t *testing.T) {
	t.Chdir(t.TempDir())
	var manyKeys string
	for i := range 501 {
		manyKeys += fmt.Sprintf("key-%d: a\n", i)
	}
	for want, text := range map[string]string{
		"already defined at line 1": strings.Repeat("report: true\n", 3000),
		"may have 500 keys":         manyKeys,
		"aliases written out":       "certificates:\n- &a {dns: [" + strings.Repeat("a, ", 1000) + "]}\n" + strings.Repeat("- *a\n", 1000),
		"above the limit":           "certificates: &a [*a]",
	} {
		if _, err := parseConfig(text); err == nil || !strings.Contains(err.Error(), want) || len(err.Error()) > 200 {
			t.Errorf("got %.300v, want %q", err, want)
		}
	}
}
