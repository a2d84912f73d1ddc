package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/internal/pemfile"
)

const certificatesKey, trustKey = "certificates", "trust"

// A configFile is the entries of agent --config. Its top level has gone into the flags.
type configFile struct {
	path         string
	certificates []agent.Certificate
	trust        []agent.Trust
	// places has where each entry starts, in the order of an [agent.EntryError].
	places []string
}

// readConfigFile sets each of the flags that the file has, unless it is overridden.
func readConfigFile(path string, flags *pflag.FlagSet, overridden func(flag string) bool) (*configFile, error) {
	file := &configFile{path: path}
	root, err := parseYAML(path)
	if err != nil || root == nil {
		return file, err
	}
	top, err := file.section(root, "the top level")
	if err != nil {
		return nil, err
	}
	if err := top.setFlags(flags, overridden, certificatesKey, trustKey); err != nil {
		return nil, err
	}
	if err := file.readEntries(top, certificatesKey, file.addCertificate); err != nil {
		return nil, err
	}
	return file, file.readEntries(top, trustKey, file.addTrust)
}

// parseYAML returns nil for a file with nothing but comments.
func parseYAML(path string) (*yaml.Node, error) {
	data, err := pemfile.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	text, err := pemfile.Text(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%s: %w%s", path, err, pastingAdvice(text))
		case isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("%s: line %d: a second YAML document starts; remove the ---", path, document.Line)
		default:
			root = document.Content[0]
		}
	}
}

// pastingAdvice names what an editor or a web page puts in, and YAML's own messages do not.
func pastingAdvice(text string) string {
	for i, line := range strings.Split(text, "\n") {
		switch start := strings.TrimLeft(line, " "); {
		case strings.HasPrefix(start, "\t"):
			return fmt.Sprintf("; line %d is indented with a tab, so use spaces", i+1)
		case strings.HasPrefix(start, "```"):
			return fmt.Sprintf("; line %d is a Markdown fence, so remove it", i+1)
		case strings.Contains(line, "\u00a0"):
			return fmt.Sprintf("; line %d has a no-break space, so type a plain one", i+1)
		}
	}
	return ""
}

func (c *configFile) readEntries(top section, key string, add func(section) error) error {
	list, present := top.values[key]
	if !present {
		return nil
	}
	for i, node := range items(&list) {
		entry, err := c.section(node, fmt.Sprintf("%s[%d]", key, i))
		if err != nil {
			return err
		}
		if err := add(entry); err != nil {
			return err
		}
		c.places = append(c.places, entry.place(node))
	}
	return nil
}

func (c *configFile) addCertificate(entry section) error {
	var f requestFlags
	flags := new(pflag.FlagSet)
	f.register(flags)
	if err := entry.setFlags(flags, nil); err != nil {
		return err
	}
	if !flags.Changed("cert-dir") {
		f.dir = "" // It is the top level's.
	}
	certificate, err := f.certificate()
	c.certificates = append(c.certificates, certificate)
	return entry.locate(err)
}

func (c *configFile) addTrust(entry section) error {
	var f trustFlags
	flags := new(pflag.FlagSet)
	f.register(flags)
	name := flags.String("name", "", "")
	if err := entry.setFlags(flags, nil); err != nil {
		return err
	}
	config, err := f.config()
	c.trust = append(c.trust, agent.Trust{Name: *name, Config: config, Credentials: f.operator.ifGiven()})
	return entry.locate(err)
}

// locate adds the file, and the entry's place, to a mistake in the whole configuration.
func (c *configFile) locate(err error) error {
	if err == nil || c.path == "" {
		return err
	}
	if inEntry, ok := errors.AsType[*agent.EntryError](err); ok {
		return fmt.Errorf("%s: %w", c.places[inEntry.Index], err)
	}
	return fmt.Errorf("%s: %w", c.path, err)
}
