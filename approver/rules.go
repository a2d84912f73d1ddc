package approver

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/names"
)

// A requester is who the API server has authenticated. A field is empty for a requester of another kind.
type requester struct {
	user                            string
	groups                          []string
	node, namespace, serviceAccount string
}

func requesterOf(spec certv1.CertificateSigningRequestSpec) requester {
	who := requester{user: spec.Username, groups: spec.Groups}
	if node, isNode := strings.CutPrefix(who.user, names.NodeUser); isNode && len(node) <= maxNodeName && slices.Contains(who.groups, nodesGroup) {
		who.node = node
	}
	if account, isAccount := strings.CutPrefix(who.user, "system:serviceaccount:"); isAccount && slices.Contains(who.groups, "system:serviceaccounts") {
		who.namespace, who.serviceAccount, _ = strings.Cut(account, ":")
	}
	return who
}

// words has the value of each word that a rule may use.
func (who requester) words() map[string]string {
	return map[string]string{nodePlaceholder: who.node, "{namespace}": who.namespace, "{serviceaccount}": who.serviceAccount, "{user}": who.user}
}

// A holder is the user or the group that a rule is for. The zero holder is anyone.
type holder struct{ user, group string }

func (h holder) includes(who requester) bool {
	return (h.user == "" || h.user == who.user) && (h.group == "" || slices.Contains(who.groups, h.group))
}

const holderAdvice = `end it in " for user:NAME" or " for group:NAME"`

func cutHolder(text string) (rest string, h holder, err error) {
	rest, whom, found := strings.Cut(strings.TrimSpace(text), " for ")
	switch kind, name, _ := strings.Cut(strings.TrimSpace(whom), ":"); {
	case !found:
	case regexp.MustCompile(`[, ](user|group):`).MatchString(name):
		err = errors.New("it names several requesters; repeat the rule for each")
	case kind == "user" && name != "":
		h.user = name
	case kind == "group" && name != "":
		h.group = name
	default:
		err = errors.New("to name who may have it, " + holderAdvice)
	}
	return strings.TrimSpace(rest), h, err
}

// A rule gives the names that match an expression to a holder.
type rule struct {
	expression string
	holder
	isDNS bool
}

type rules []rule

// word matches what may be meant as a word, and not a count such as {2}.
func word() *regexp.Regexp { return regexp.MustCompile(`(\\[pPx])?\{[A-Za-z][\w-]*\}`) }

func parseRules(flag string, texts []string, isDNS bool) (all rules, err error) {
	for _, text := range texts {
		r := rule{isDNS: isDNS}
		if r.expression, r.holder, err = cutHolder(text); err == nil {
			r.expression = escapeLoneDots(r.expression)
			err = r.check()
		}
		if err != nil {
			return nil, fmt.Errorf("%s %#q: %w", flag, text, err)
		}
		all = append(all, r)
	}
	return all, nil
}

// escapeLoneDots takes a dot without a count as the dot that was meant. As any character, it would let a-b.c pass for a.b.c.
func escapeLoneDots(expression string) string {
	return regexp.MustCompile(`\\.|\.([*+?]|\{\d)?`).ReplaceAllStringFunc(expression, func(found string) string {
		return cmp.Or(map[string]string{".": `\.`}[found], found)
	})
}

// isSetOff reports whether only fixed text stands between each word and the separators around it.
// Otherwise one name can be read in two ways, as a-b-c can under {serviceaccount}-{namespace}.
func isSetOff(marked, marks string) bool {
	const separator = `(\\\.|\[\\\.\]|[/:@])`
	before, after := regexp.MustCompile(`(^|[(|]|`+separator+`(\)[?*+])?)[\w-]*$`), regexp.MustCompile(`^[\w-]*($|[)|]|(\((\?:)?)?`+separator+`($|[^?*]))`)
	for i, r := range marked {
		if strings.ContainsRune(marks, r) && (!before.MatchString(marked[:i]) || !after.MatchString(marked[i+utf8.RuneLen(r):])) {
			return false
		}
	}
	return true
}

func (r rule) check() error {
	// In the syntax tree, these runes stand for the words that tie a name to its requester. Any namespace can have any service account.
	const tie, other = "\ue000", "\ue001"
	marks := strings.NewReplacer(nodePlaceholder, tie, "{namespace}", tie, "{user}", tie, "{serviceaccount}", other)
	marked := marks.Replace(r.expression)
	if err := pattern(strings.NewReplacer(tie, nodePlaceholder, other, nodePlaceholder).Replace(marked)).check(); err != nil {
		return err
	}
	tree, err := syntax.Parse(marked, syntax.Perl)
	if err != nil {
		return err
	}
	for _, unknown := range word().FindAllString(marked, -1) {
		if unknown[0] == '{' {
			return fmt.Errorf("%s is not a word; use {node}, {namespace}, {serviceaccount} or {user}", unknown)
		}
	}
	switch {
	case strings.Contains(r.expression, nodePlaceholder) && (strings.Contains(r.expression, "{namespace}") || strings.Contains(marked, other)):
		return errors.New("no requester is both a node and a service account; write a rule for each")
	case r.holder == holder{} && !alwaysHas(tree, []rune(tie)[0]):
		return errors.New("any requester could get a name that it matches; put {node}, {namespace} or {user} in each such name, or " + holderAdvice)
	case r.holder == holder{} && !isSetOff(marked, tie+other):
		return errors.New("one requester could get another's name; set each word off with a dot, a slash or a colon")
	}
	return nil
}

// alwaysHas reports whether each text that an expression matches has mark in it.
func alwaysHas(tree *syntax.Regexp, mark rune) bool {
	switch tree.Op {
	case syntax.OpLiteral:
		return slices.Contains(tree.Rune, mark)
	case syntax.OpAlternate:
		return !slices.ContainsFunc(tree.Sub, func(sub *syntax.Regexp) bool { return !alwaysHas(sub, mark) })
	case syntax.OpConcat, syntax.OpCapture, syntax.OpPlus, syntax.OpRepeat:
		return (tree.Op != syntax.OpRepeat || tree.Min > 0) && slices.ContainsFunc(tree.Sub, func(sub *syntax.Regexp) bool { return alwaysHas(sub, mark) })
	}
	return false
}

// A grant is the rules that hold for one requester.
type grant []compiledRule

type compiledRule struct {
	*regexp.Regexp
	mayHaveStar bool
}

func (all rules) compile(who requester) (g grant) {
	for _, r := range all {
		applies, replacements := r.includes(who), []string(nil)
		for word, value := range who.words() {
			// The DNS names of the user ALICE would be those of alice.
			isUsable := value != "" && (!r.isDNS || value == strings.ToLower(value))
			applies = applies && (isUsable || !strings.Contains(r.expression, word))
			replacements = append(replacements, word, "(?:"+regexp.QuoteMeta(value)+")")
		}
		if !applies {
			continue
		}
		flags := map[bool]string{true: "(?i)"}[r.isDNS]
		// Only a name that is not UTF-8 fails to compile.
		if expression, err := regexp.Compile(flags + `\A(?:` + strings.NewReplacer(replacements...).Replace(r.expression) + `)\z`); err == nil {
			g = append(g, compiledRule{expression, strings.Contains(r.expression, `\*`)})
		}
	}
	return g
}

// match holds a star to the rules that spell one out, since clients take it as a wildcard in a common name too.
func (g grant) match(name string) bool {
	return !strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }) && slices.ContainsFunc(g, func(r compiledRule) bool {
		return r.MatchString(name) && (r.mayHaveStar || !strings.Contains(name, "*"))
	})
}

type rangeRule struct {
	prefix netip.Prefix
	holder
}

func parseRangeRules(texts []string) (all []rangeRule, err error) {
	for _, text := range texts {
		rest, h, err := cutHolder(text)
		prefix, prefixErr := netip.ParsePrefix(rest)
		if prefixErr != nil {
			err = errors.New("it is not a range; write it as 10.0.0.0/16, 10.0.0.7/32 or fd00::/64")
		}
		if err != nil {
			return nil, fmt.Errorf("--allow-cidr %q: %w", text, err)
		}
		all = append(all, rangeRule{unmapPrefix(prefix), h})
	}
	return all, nil
}
