package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/cmd/certrotor/internal/simulate"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
)

// flagsFromEnvironment fills the flags that the command line left alone.
func flagsFromEnvironment(flags *pflag.FlagSet) error {
	var problems []error
	flags.VisitAll(func(flag *pflag.Flag) {
		variable := "CERTROTOR_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if flag.Changed || flag.Name == "help" || flag.Name == "version" {
			return
		}
		values := []string{os.Getenv(variable)}
		if isRepeatable(flag) {
			values = strings.FieldsFunc(values[0], func(r rune) bool { return r == '\n' || r == '\r' })
		}
		for _, value := range values {
			value = strings.TrimSpace(value)
			if value == "" {
				continue
			}
			if err := flags.Set(flag.Name, value); err != nil {
				problems = append(problems, fmt.Errorf("%s in the environment: %w", variable, err))
			}
		}
	})
	return errors.Join(problems...)
}

func isRepeatable(flag *pflag.Flag) bool {
	_, repeatable := flag.Value.(pflag.SliceValue)
	return repeatable
}

// trimLists lets a list have spaces around its commas.
func trimLists(flags *pflag.FlagSet) {
	flags.Visit(func(flag *pflag.Flag) {
		if list, ok := flag.Value.(pflag.SliceValue); ok && flag.Value.Type() == "stringSlice" {
			items := list.GetSlice()
			for i := range items {
				items[i] = strings.TrimSpace(items[i])
			}
			_ = list.Replace(items)
		}
	})
}

// checkPath refuses a path that counts on a shell, which is not there for a file, a variable or --flag=~/x.
func checkPath(flag *pflag.Flag, text string) error {
	switch kind, _ := pflag.UnquoteUsage(flag); {
	case strings.HasPrefix(text, "file:") && (kind == "source" || kind == "target"), strings.HasPrefix(text, "tpm:") && strings.Contains(flag.Name, "key"):
		_, text, _ = strings.Cut(text, ":")
	case kind != "file" && kind != "folder" && kind != "key":
		return nil
	}
	if found := regexp.MustCompile(`^~|(^|[/\\])(\$[A-Za-z_]\w*|%\w+%)|\$[{(]\w*`).FindString(text); found != "" {
		return fmt.Errorf("%s: nothing expands the %s in %q; write the path in full", flag.Name, strings.TrimLeft(found, `/\`), text)
	}
	return nil
}

func checkPaths(flags *pflag.FlagSet) (err error) {
	flags.Visit(func(flag *pflag.Flag) {
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, text := range values {
			if problem := checkPath(flag, text); problem != nil {
				err = fmt.Errorf("--%w", problem)
			}
		}
	})
	return err
}

// A singleValue notices when a flag that takes one value is given several.
type singleValue struct {
	pflag.Value
	given []string
}

func (v *singleValue) Set(text string) error {
	if !slices.Contains(v.given, text) {
		v.given = append(v.given, text)
	}
	return v.Value.Set(text)
}

// noticeRepeats prepares the flags of cmd and its subcommands for checkRepeats.
func noticeRepeats(cmd *cobra.Command) {
	wrap := func(flag *pflag.Flag) {
		_, wrapped := flag.Value.(*singleValue)
		if !wrapped && !isRepeatable(flag) && flag.NoOptDefVal == "" {
			flag.Value = &singleValue{Value: flag.Value}
		}
	}
	cmd.Flags().VisitAll(wrap)
	cmd.PersistentFlags().VisitAll(wrap)
	for _, sub := range cmd.Commands() {
		noticeRepeats(sub)
	}
}

// checkRepeats refuses a second output, which can only mean that both are wanted.
// A second value of another flag may be meant to override a script's.
func checkRepeats(flags *pflag.FlagSet, log *slog.Logger) (err error) {
	flags.Visit(func(flag *pflag.Flag) {
		value, ok := flag.Value.(*singleValue)
		switch {
		case !ok || len(value.given) < 2:
		case flag.Name == "out-dir" || flag.Name == "pid-file" || flag.Name == "secret":
			err = fmt.Errorf("--%s is given more than once, but takes one value; serve the other with --exec, or with another entry in agent --config", flag.Name)
		default:
			log.Warn("a flag is given more than once, and the last value counts", "flag", "--"+flag.Name)
		}
	})
	return err
}

// durationVar is for every duration flag, so that all take the same units.
func durationVar(flags *pflag.FlagSet, target *time.Duration, name string, initial time.Duration, usage string) {
	*target = initial
	flags.Var((*longDuration)(target), name, usage)
}

// A longDuration is a duration flag that takes days.
type longDuration time.Duration

func (*longDuration) Type() string { return "duration" }

func (t *longDuration) String() string {
	if *t == 0 {
		return "" // The help then shows no default.
	}
	return simulate.FormatDuration(time.Duration(*t))
}

func (t *longDuration) Set(text string) error {
	d, err := simulate.ParseDuration(text)
	*t = longDuration(d)
	return err
}

// operatorFlags find credentials as kubectl does, or in the pod.
type operatorFlags struct {
	kubeconfig, context string
}

func (f *operatorFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: $KUBECONFIG, ~/.kube/config, or the pod's service account)")
	flags.StringVar(&f.context, "context", "", "`name` of the kubeconfig context to use")
}

// restConfig reads the files afresh, so that a replaced token works.
func (f *operatorFlags) restConfig() (*rest.Config, error) {
	return kubeconfig.Find(f.kubeconfig, f.context)
}

// dial returns a Conn that follows the files.
func (f *operatorFlags) dial() (*kube.Conn, error) {
	if _, err := f.restConfig(); err != nil {
		return nil, err
	}
	conn, err := kube.Open(f.restConfig)
	if err != nil {
		return nil, fmt.Errorf("%w; check --kubeconfig and --context", err)
	}
	return conn, nil
}

// dialPatiently is for a command that ends. It waits for a busy server, and says so once.
func (f *operatorFlags) dialPatiently(cmd *cobra.Command) (*kube.Conn, error) {
	conn, err := f.dial()
	if err != nil {
		return nil, err
	}
	return conn.Patient(func(err error) { cmd.PrintErrf("warning: %v; waiting\n", err) }), nil
}

func (f operatorFlags) credentials() agent.Credentials {
	return agent.Kubeconfig{Path: f.kubeconfig, Context: f.context}
}

// ifGiven returns nil if the flags name no credentials.
func (f operatorFlags) ifGiven() agent.Credentials {
	if f == (operatorFlags{}) {
		return nil
	}
	return f.credentials()
}
