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
	text, err := pemfile.ReadText(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF):
			return root, checkSize(path, root, new(maxExpanded))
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

// The limits of a file. A node of its YAML counts as nodeSize bytes, besides its text.
const maxExpanded, nodeSize, maxKeys = 8 << 20, 32, 500

// checkSize walks the file as its aliases expand it, until the budget is spent. It comes before
// package yaml, which compares each key of a mapping with every other, and describes each pair that is alike.
func checkSize(path string, node *yaml.Node, budget *int) error {
	if node == nil {
		return nil
	}
	line := node.Line
	node = resolve(node)
	if *budget -= nodeSize + len(node.Value); *budget < 0 {
		return fmt.Errorf("%s: line %d: with its aliases written out, the file is above the limit of 8 MiB, or 250,000 values", path, line)
	}
	lines := map[string]int{}
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 {
			key := resolve(child).Value
			if first, repeated := lines[key]; repeated {
				return fmt.Errorf("%s: line %d: mapping key %.64q already defined at line %d", path, child.Line, key, first)
			} else if lines[key] = child.Line; len(lines) > maxKeys {
				return fmt.Errorf("%s: line %d: a mapping may have %d keys", path, child.Line, maxKeys)
			}
		}
		if err := checkSize(path, child, budget); err != nil {
			return err
		}
	}
	return nil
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
