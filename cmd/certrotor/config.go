package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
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
	if mapping := resolve(node); mapping.Kind == yaml.MappingNode && (strings.HasSuffix(flag.Name, "label") || strings.HasSuffix(flag.Name, "annotation")) {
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
