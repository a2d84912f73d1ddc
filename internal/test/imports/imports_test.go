// Package imports_test guards what each package makes its importers link.
package imports_test

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/certrotor/certrotor/"

// dependencies returns all that each package of the module links, with the module's own as ./PATH.
func dependencies(t *testing.T) map[string][]string {
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	all := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(out), module, "./")) {
		fields := strings.Fields(line)
		all[fields[0]] = fields[1:]
	}
	return all
}

func under(pattern string) func(path string) bool {
	return regexp.MustCompile(`^(` + pattern + `)(/|$)`).MatchString
}

func TestHeavyDependenciesStayInTheirPackages(t *testing.T) {
	const programs, tests = `\./(cmd|examples)`, `\./(internal/test|e2e)`
	all := dependencies(t)
	for dependency, allowed := range map[string]string{
		`k8s.io/client-go/util/certificate`:       tests + `|\./(compat|examples)`,
		`k8s.io/client-go/(kubernetes|informers)`: tests + `|\./(compat|examples)`,
		`\./internal/test|testing`:                tests + `|\./fake`,
		`github.com/prometheus`:                   programs + `|\./(metrics|agent)`,
		`github.com/spf13/cobra`:                  programs,
		`github.com/google/go-tpm`:                programs + `|\./(keys/tpm|internal/agent/inspect)`,
		`github.com/pkg/sftp`:                     programs + `|\./(trust|agent|signer|metrics|internal/agent|internal/cluster)`,
		`golang.org/x/crypto/ssh`:                 programs + `|\./(trust|agent|signer|internal/agent|hostkey|node|approver|metrics|internal/(cluster|pin))`,
	} {
		for name, linked := range all {
			i := slices.IndexFunc(linked, under(dependency))
			if i >= 0 && !under(allowed)(name) {
				t.Errorf("%s links %s", name, linked[i])
			}
		}
	}
}

func TestImportsPointDown(t *testing.T) {
	layers := strings.Fields("agent signer compat/certificate metrics approver node trust reload transport manager hostkey csr store keys jitter health")
	all := dependencies(t)
	for i, lower := range layers {
		for _, upper := range layers[:i] {
			if slices.Contains(all["./"+lower], "./"+upper) {
				t.Errorf("%s links %s", lower, upper)
			}
		}
	}
}

func TestEachPublicPackageHasAnExample(t *testing.T) {
	for name := range dependencies(t) {
		if regexp.MustCompile(`/(internal|cmd|examples|e2e)(/|$)`).MatchString(name) {
			continue
		}
		if exec.Command("sh", "-c", `grep -q '^func Example()' "$0"/*_test.go`, "../../../"+name).Run() != nil {
			t.Errorf("%s has no Example", name)
		}
	}
}
