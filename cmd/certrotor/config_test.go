package main

import (
	"log/slog"
	"os"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const cleanConfig = `cert-dir: pki
certificates:
  - name: db
    signer: example.com/internal
    usage: [server auth]
    dns: [db.test]
    exact-usages: true
    label: [app=db]
    out-dir: out
    out-mode: "0640"
    exec: ["echo a, b"]
trust:
  - from: ["file:ca.crt"]
    to: ["file:bundle.crt"]
`

func parseConfig(text string) (agent.Config, error) {
	testfiles.Write("config.yaml", []byte(text))
	var settings agentSettings
	file, err := readConfigFile("config.yaml", settings.flagSet(), nil)
	if err != nil {
		return agent.Config{}, err
	}
	return settings.agentConfig(file)
}

func TestAConfigFileAsPeopleSaveItMeansTheSame(t *testing.T) {
	t.Chdir(t.TempDir())
	want := testpki.Must(parseConfig(cleanConfig))
	if db := want.Certificates[0]; db.Output.Mode != 0o640 || db.Output.Commands[0] != "echo a, b" || db.Spec.Labels["app"] != "db" || len(want.Trust) != 1 {
		t.Fatalf("got %+v", want)
	}
	for name, text := range map[string]string{
		"CRLF":         strings.ReplaceAll(cleanConfig, "\n", "\r\n"),
		"a BOM":        "\ufeff" + cleanConfig,
		"UTF-16":       testpki.Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(cleanConfig)),
		"no lists":     strings.NewReplacer("[", "", "]", "").Replace(cleanConfig),
		"no quotes":    strings.Replace(cleanConfig, `"0640"`, "0640", 1),
		"yes for true": strings.Replace(cleanConfig, "true", "yes", 1),
		"markers":      "---\n" + cleanConfig + "---\n",
		"a label map":  strings.Replace(cleanConfig, "[app=db]", "{app: db}", 1),
	} {
		if got, err := parseConfig(text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestAMistakeInTheConfigFileIsNamedWithItsPlace(t *testing.T) {
	t.Chdir(t.TempDir())
	const another = "  - {signer: a.b/c, usage: server auth, dns: a, "
	for _, c := range []struct{ old, edited, want string }{
		{"out-dir", "outdir", `line 9, in certificates[0]: unknown key "outdir"; did you mean out-dir?`},
		{"certificates", "Certificate", `line 2, in the top level: unknown key "Certificate"; did you mean certificates?`},
		{"cert-dir", "signer", `line 1, in the top level: the key "signer" belongs in an entry of certificates`},
		{"exact-usages", "once", `line 7, in certificates[0]: the key "once" belongs at the top level`},
		{"true", "perhaps", `line 7, in certificates[0]: exact-usages takes true or false, not "perhaps"`},
		{"out-dir: out", "out-dir: [a, b]", "line 9, in certificates[0]: out-dir takes one value, not a list"},
		{"out-dir: out", "out-dir:", "line 9, in certificates[0]: out-dir has no value"},
		{"[db.test]", "{a: b}", "line 6, in certificates[0]: dns takes text, not a structure"},
		{"exact-usages: true", "name: again", `mapping key "name" already defined at line 3`},
		{"exact-usages: true", "key-type: tpm", "line 3, in certificates[0]: --out-dir cannot hold a key"},
		{"trust:", another + "name: db}\ntrust:", `line 12, in certificates[1]: the name "db" already belongs`},
		{"trust:", another + "out-dir: ./out/}\ntrust:", "line 12, in certificates[1]: "},
		{"file:bundle.crt", "file:out/tls.crt", "line 13, in trust[0]: "},
		{"    signer", "\tsigner", "line 4 is indented with a tab"},
		{"cert-dir: ", "cert-dir:\u00a0", "line 1 has a no-break space"},
		{"cert-dir", "```yaml\ncert-dir", "line 1 is a Markdown fence"},
		{"trust:", "---\ntrust:", "line 12: a second YAML document starts"},
	} {
		testfiles.Write("config.yaml", []byte(strings.Replace(cleanConfig, c.old, c.edited, 1)))
		root := newRootCommand(func(*slog.Logger) {})
		root.SetArgs([]string{"agent", "--config", "config.yaml", "--once", "--timeout", "1s"})
		if err := root.ExecuteContext(t.Context()); err == nil || !strings.HasPrefix(err.Error(), "config.yaml: ") || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %s", err, c.want)
		}
	}
	if written := testpki.Must(os.ReadDir(".")); len(written) != 1 {
		t.Errorf("the folder holds %v", written)
	}
}
