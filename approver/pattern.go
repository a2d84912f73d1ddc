package approver

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const nodePlaceholder = "{node}"

// A pattern is a regular expression for a whole DNS name, with placeholders for a node's name.
type pattern string

func (p pattern) with(expression string) string {
	return strings.ReplaceAll(string(p), nodePlaceholder, expression)
}

func (p pattern) compile(node string) (*regexp.Regexp, error) {
	return regexp.Compile(`(?i)\A(?:` + p.with("(?:"+regexp.QuoteMeta(node)+")") + `)\z`)
}

func (p pattern) check() error {
	if strings.TrimSpace(string(p)) == "" {
		return errors.New("it is empty")
	}
	// Compiling without the anchors refuses a pattern such as `a)|(b`, which would slip out of them.
	plain, err := regexp.Compile(string(p))
	if err != nil {
		return err
	}
	// A placeholder stands on its own exactly if a group in its place counts as one.
	grouped, err := regexp.Compile(p.with("(x)"))
	if err != nil || grouped.NumSubexp() != plain.NumSubexp()+strings.Count(string(p), nodePlaceholder) {
		return errors.New(`{node} cannot stand after a backslash, inside [...] or inside \Q...\E`)
	}
	_, err = p.compile("node")
	return err
}

// matcher returns a test for the DNS names of one node. It compiles on first use.
func matcher(patterns []pattern, node string) func(name string) bool {
	var compiled []*regexp.Regexp
	return func(name string) bool {
		if compiled == nil {
			for _, p := range patterns {
				// Only a name that no Node can have, such as invalid UTF-8, fails to compile.
				if expression, err := p.compile(node); err == nil {
					compiled = append(compiled, expression)
				}
			}
		}
		return slices.ContainsFunc(compiled, func(expression *regexp.Regexp) bool { return expression.MatchString(name) })
	}
}

// nodeNames matches the whole names of nodes. The zero value matches none.
type nodeNames struct{ expression *regexp.Regexp }

func compileNodeNames(text string) (nodeNames, error) {
	if text == "" {
		return nodeNames{}, nil
	}
	if err := pattern(text).check(); err != nil {
		return nodeNames{}, fmt.Errorf("%#q: %w", text, err)
	}
	expression, err := pattern(text).compile("")
	return nodeNames{expression}, err
}

func (n nodeNames) has(node string) bool {
	return n.expression != nil && n.expression.MatchString(node)
}
