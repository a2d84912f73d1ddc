package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/metrics"
)

// A surface is the set of names that programs can rely on, one to a line.
type surface map[string]bool

func TestEveryPromisedFlagMetricAndJSONFieldIsStillThere(t *testing.T) {
	today := surface{}
	today.addFlags(newRootCommand(func(*slog.Logger) {}))
	today.addMetrics(allCollectors(t)...)
	today.addFields("json status .certificates[]", reflect.TypeFor[inspect.Finding]())

	today.addFields("json hosts list .hosts[]", reflect.TypeFor[hosts.Host]())
	today.addFields("json fleet status .nodes[]", reflect.TypeFor[fleet.Finding]())
	today.addOutput("json simulate ", printedJSON(t, "simulate", "-o", "json"))

	promised := string(testpki.Must(os.ReadFile("testdata/promised.txt")))
	for line := range strings.Lines(promised) {
		line = strings.TrimSpace(line)
		if !strings.HasPrefix(line, "#") && !today[line] {
			t.Errorf("gone or changed: %s", line)
		}
		delete(today, line)
	}
	t.Logf("to add to promised.txt at the next release:\n%s", strings.Join(slices.Sorted(maps.Keys(today)), "\n"))
}

func allCollectors(t *testing.T) []prometheus.Collector {
	return append(signerMetrics("name", nil)[1:], metrics.Certificate("name", nil), metrics.Node(nil), metrics.Approver(nil), metrics.Reload("name", nil),
		metrics.Trust(nil), agentMetrics(t), newConfigHealthy(), newFleetCollector(nil, fleet.Gates{}, nil))
}

type unusedServer struct{}

func (unusedServer) RESTConfig() (*rest.Config, error) {
	return &rest.Config{Host: "https://127.0.0.1:1"}, nil
}

// agentMetrics describes what an agent with two entries collects. The agent is never run.
func agentMetrics(t *testing.T) prometheus.Collector {
	config := agent.Config{Dir: t.TempDir()}
	for _, name := range []string{"a", "b"} {
		entry := agent.Certificate{Name: name, Credentials: unusedServer{}, Output: agent.Output{Dir: t.TempDir()}}
		entry.Spec.SignerName, entry.Template.Subject.CommonName = certv1.KubeAPIServerClientSignerName, name
		config.Certificates = append(config.Certificates, entry)
	}
	opened := testpki.Must(agent.New(config))
	t.Cleanup(opened.Close)
	return prometheus.CollectorFunc(opened.Metrics().Collect)
}

func (s surface) addFlags(cmd *cobra.Command) {
	s["command "+cmd.CommandPath()] = true
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		s["flag "+cmd.CommandPath()+" --"+flag.Name] = true
		if flag.Shorthand != "" {
			s["flag "+cmd.CommandPath()+" -"+flag.Shorthand] = true
		}
	})
	for _, sub := range cmd.Commands() {
		s.addFlags(sub)
	}
}

func (s surface) addMetrics(collectors ...prometheus.Collector) {

	parts := regexp.MustCompile(`fqName: "(\w+)".*constLabels: \{(\w*).*variableLabels: \{(.*)\}\}`)
	for desc := range describe(collectors...) {
		found := parts.FindStringSubmatch(desc.String())
		s["metric "+found[1]] = true
		for label := range strings.FieldsSeq(found[2] + " " + strings.ReplaceAll(found[3], ",", " ")) {
			s["metric "+found[1]+" "+label] = true
		}
	}
}

// addFields also finds the fields that are left out while they are empty.
func (s surface) addFields(path string, t reflect.Type) {
	switch {
	case t == reflect.TypeFor[time.Time]():
		s[path+" time"] = true
	case t.Kind() == reflect.Pointer:
		s.addFields(path, t.Elem())
	case t.Kind() == reflect.Slice:
		s.addFields(path+"[]", t.Elem())
	case t.Kind() == reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" {
				s.addFields(path+"."+name, field.Type)
			}
		}
	default:
		s[path+" "+t.Kind().String()] = true
	}
}

func (s surface) addOutput(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for name, field := range value {
			s.addOutput(path+"."+name, field)
		}
	case []any:
		s.addOutput(path+"[]", value[0])
	default:
		s[fmt.Sprintf("%s %T", path, value)] = true
	}
}

func printedJSON(t *testing.T, args ...string) (value any) {
	var out bytes.Buffer
	root := newRootCommand(func(*slog.Logger) {})
	root.SetArgs(args)
	root.SetOut(&out)
	_ = root.ExecuteContext(t.Context())
	if err := json.Unmarshal(out.Bytes(), &value); err != nil {
		t.Fatalf("%s: %v", args, err)
	}
	return value
}
