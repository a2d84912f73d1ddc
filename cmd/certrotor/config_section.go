package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// A section is a mapping of the configuration file, whose keys are flags.
type section struct {
	path, name string
	node       *yaml.Node
	values     map[string]yaml.Node
}

func (c *configFile) section(node *yaml.Node, name string) (section, error) {
	s := section{path: c.path, name: name, node: resolve(node)}
	if s.node.Kind != yaml.MappingNode {
		return s, s.locate(errors.New("want keys with values, as in name: value"))
	}
	// Decoding refuses a key that stands twice, and follows merge keys.
	return s, s.locate(s.node.Decode(&s.values))
}

func (s section) place(node *yaml.Node) string {
	return fmt.Sprintf("%s: line %d, in %s", s.path, node.Line, s.name)
}

func (s section) locate(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", s.place(s.node), err)
}

// keyNode returns the value's node for a key that was merged in.
func (s section) keyNode(key string) *yaml.Node {
	for pair := range slices.Chunk(s.node.Content, 2) {
		if pair[0].Value == key {
			return pair[0]
		}
	}
	return new(s.values[key])
}

// setFlags sets the flag of each key, but for those overridden and the otherKeys.
func (s section) setFlags(flags *pflag.FlagSet, overridden func(flag string) bool, otherKeys ...string) error {
	keys := slices.SortedFunc(maps.Keys(s.values), func(a, b string) int {
		return cmp.Or(cmp.Compare(s.values[a].Line, s.values[b].Line), cmp.Compare(s.values[a].Column, s.values[b].Column))
	})
	for _, key := range keys {
		var err error
		switch flag := flags.Lookup(key); {
		case slices.Contains(otherKeys, key):
		case flag == nil:
			err = unknownKey(key, flags, otherKeys)
		case flag.Changed:
			err = fmt.Errorf("%s and %s are one setting; drop one", key, flag.Name)
		case overridden == nil || !overridden(flag.Name):
			err = setFlag(flags, flag, new(s.values[key]))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", s.place(s.keyNode(key)), err)
		}
	}
	trimLists(flags)
	return nil
}

func setFlag(flags *pflag.FlagSet, flag *pflag.Flag, node *yaml.Node) error {
	values := []*yaml.Node{resolve(node)}
	if isRepeatable(flag) {
		values = items(node)
	}
	if mapping := resolve(node); mapping.Kind == yaml.MappingNode && (flag.Name == "label" || flag.Name == "annotation") {
		values = joinPairs(mapping)
	}
	if flag.Name == "exec" && isOneCommand(values) {
		return errors.New("exec takes a list of whole commands, and this looks like the words of one; " +
			"write it on one line, as in exec: systemctl reload nginx, or give each program's full path")
	}
	for _, value := range values {
		text := value.Value
		switch {
		case value.Kind == yaml.SequenceNode && !isRepeatable(flag):
			return fmt.Errorf("%s takes one value, not a list", flag.Name)
		case value.Kind != yaml.ScalarNode:
			return fmt.Errorf("%s takes %s, not a structure; put a value with a colon in quotes", flag.Name, describeType(flag))
		case isNull(value):
			return fmt.Errorf("%s has no value", flag.Name)
		case flag.Value.Type() == "bool":
			text = spellBool(value)
		}
		if err := checkPath(flag, text); err != nil {
			return err
		}
		if err := flags.Set(flag.Name, text); err != nil {
			return fmt.Errorf("%s takes %s, not %q", flag.Name, describeType(flag), text)
		}
	}
	return nil
}

// isOneCommand reports whether a list reads as a container's command does: a program, and then its arguments.
func isOneCommand(items []*yaml.Node) bool {
	isWord := func(text string) bool { return len(strings.Fields(text)) == 1 }
	isPath := func(text string) bool { return strings.ContainsAny(text, `/\`) }
	if len(items) < 2 || !isWord(items[0].Value) {
		return false
	}
	isProgram := func(text string) bool { _, err := exec.LookPath(text); return err == nil }
	first := items[0].Value
	return slices.Contains([]string{"sh", "bash"}, filepath.Base(first)) || slices.ContainsFunc(items[1:], func(item *yaml.Node) bool {
		// Where neither is a program, both may be scripts that this machine lacks.
		isArgument := !isPath(item.Value) || !isProgram(item.Value) && (isProgram(first) || !isPath(first))
		return strings.HasPrefix(item.Value, "-") || isWord(item.Value) && isArgument
	})
}

// joinPairs lets KEY=VALUE pairs stand as a mapping, as they do in Kubernetes' files.
func joinPairs(mapping *yaml.Node) (pairs []*yaml.Node) {
	for pair := range slices.Chunk(mapping.Content, 2) {
		value := resolve(pair[1])
		pairs = append(pairs, &yaml.Node{Kind: value.Kind, Value: pair[0].Value + "=" + value.Value})
	}
	return pairs
}

// spellBool takes yes, no, on and off too, as Kubernetes' files do.
func spellBool(node *yaml.Node) string {
	var value bool
	if err := node.Decode(&value); err != nil {
		return node.Value
	}
	return strconv.FormatBool(value)
}

func describeType(flag *pflag.Flag) string {
	return cmp.Or(map[string]string{
		"bool": "true or false", "int": "a whole number", "float64": "a number such as 0.2",
		"duration": "a duration such as 30s, 12h or 30d", "ipSlice": "IP addresses",
	}[flag.Value.Type()], "text")
}

// items takes one value, or none, in place of a list.
func items(node *yaml.Node) (all []*yaml.Node) {
	node = resolve(node)
	switch {
	case isNull(node):
		return nil
	case node.Kind != yaml.SequenceNode:
		return []*yaml.Node{node}
	}
	for _, item := range node.Content {
		all = append(all, resolve(item))
	}
	return all
}

func resolve(node *yaml.Node) *yaml.Node { return cmp.Or(node.Alias, node) }

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func unknownKey(key string, flags *pflag.FlagSet, otherKeys []string) error {
	known := slices.Clone(otherKeys)
	flags.VisitAll(func(flag *pflag.Flag) { known = append(known, flag.Name) })
	key = key[:min(len(key), 64)]
	plain := strings.ToLower(strings.TrimLeft(key, "-"))
	nearest := slices.MinFunc(known, func(a, b string) int { return cmp.Compare(editDistance(plain, a), editDistance(plain, b)) })
	if where := whereKeyBelongs(key); where != "" {
		return fmt.Errorf("the key %q belongs %s; the nearest key here is %s", key, where, nearest)
	}
	return fmt.Errorf("unknown key %q; did you mean %s?", key, nearest)
}

func whereKeyBelongs(key string) string {
	var top, certificate, trust pflag.FlagSet
	new(agentFlags).register(&top)
	new(logFlags).register(&top)
	new(requestFlags).register(&certificate)
	new(trustFlags).register(&trust)
	switch {
	case key == "config" || key == "check":
		return "on the command line"
	case top.Lookup(key) != nil || key == certificatesKey || key == trustKey:
		return "at the top level"
	case certificate.Lookup(key) != nil:
		return "in an entry of " + certificatesKey
	case trust.Lookup(key) != nil:
		return "in an entry of " + trustKey
	}
	return ""
}

// editDistance is Levenshtein's, with a changed letter counted as two edits, which favours a key that holds the other.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal += 2
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
