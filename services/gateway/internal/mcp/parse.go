package mcp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	callMethod = "tools/call"

	// These limits hold for a body that calls a tool.
	maxBytes    = 4 << 20
	maxMessages = 64
	maxDepth    = 64
)

var (
	// escapedMethodChar matches an escape sequence for any character of callMethod.
	escapedMethodChar = regexp.MustCompile(`\\(?:u00|x)(?:2f|[46][13cf]|[57][34])`)
	// plainNumber matches numbers that are short enough for a policy to compare cheaply.
	plainNumber = regexp.MustCompile(`^[-.\d]{1,64}(?:[eE][-+]?\d{1,3})?$`)
)

// Call is one call of a tool.
type Call struct {
	Tool      string
	Arguments map[string]any
}

// Body is one JSON-RPC message, or a batch of them, that calls a tool.
type Body struct {
	Calls    []*Call
	messages []map[string]any
	batch    bool
}

// Parse returns nil if no parser would find a tool call in the body. It returns an error if the body is
// ambiguous.
func Parse(text []byte) (*Body, error) {
	flat := bytes.ToLower(bytes.ReplaceAll(text, []byte{0}, nil))
	if !bytes.Contains(bytes.ReplaceAll(flat, []byte(`\`), nil), []byte(callMethod)) && !escapedMethodChar.Match(flat) {
		return nil, nil
	}
	if !utf8.Valid(text) || !json.Valid(text) {
		return nil, errors.New("it is not one plain JSON value in UTF-8")
	}
	s := scanner{tokens: decoder(text)}
	switch err := s.value(envelope, 0); {
	case err != nil || !s.calls:
		return nil, err
	case s.ambiguity != nil:
		return nil, s.ambiguity
	case len(text) > maxBytes:
		return nil, fmt.Errorf("it is over %d MiB", maxBytes>>20)
	}

	var whole any
	if err := decoder(text).Decode(&whole); err != nil {
		return nil, err
	}
	list, batch := whole.([]any)
	if !batch {
		list = []any{whole}
	} else if len(list) > maxMessages {
		return nil, fmt.Errorf("the batch has over %d messages", maxMessages)
	}
	body := &Body{batch: batch}
	for _, message := range list {
		if err := body.add(message); err != nil {
			return nil, err
		}
	}
	return body, nil
}

func decoder(text []byte) *json.Decoder {
	d := json.NewDecoder(bytes.NewReader(text))
	d.UseNumber()
	return d
}

func (b *Body) add(value any) error {
	message, ok := value.(map[string]any)
	if !ok {
		return errors.New("a message of the batch is not an object")
	}
	if err := checkKeyCase(message, "id", "method", "params"); err != nil {
		return err
	}
	b.messages = append(b.messages, message)
	if method, ok := message["method"].(string); message["method"] == nil || ok && fold(method) != callMethod {
		return nil
	} else if method != callMethod {
		return errors.New("its method is not plainly " + callMethod)
	}
	params, _ := message["params"].(map[string]any)
	tool, named := params["name"].(string)
	arguments, ok := params["arguments"].(map[string]any)
	if !named || strings.ContainsFunc(tool, unicode.IsControl) || !ok && params["arguments"] != nil {
		return errors.New("a call needs params with a name, and arguments that are an object")
	}
	if !ok {
		arguments = map[string]any{}
	}
	b.Calls = append(b.Calls, &Call{Tool: tool, Arguments: arguments})
	return checkKeyCase(params, "name", "arguments")
}

// checkKeyCase refuses a key that only some parsers would treat as one of names.
func checkKeyCase(object map[string]any, names ...string) error {
	for key := range object {
		if name := fold(key); name != key && slices.Contains(names, name) {
			return fmt.Errorf("the key %.40q must be spelt %q", key, name)
		}
	}
	return nil
}

// fold normalises a name, so that two names are equal if any parser treats them as the same.
func fold(name string) string {
	name, _, _ = strings.Cut(name, "\x00")
	return strings.ToLower(strings.ToUpper(strings.TrimSpace(name)))
}

// Identity returns the body without the fields that a client changes when it retries.
func (b *Body) Identity() string {
	var stable []map[string]any
	for _, message := range b.messages {
		if message = maps.Clone(message); message["method"] == callMethod {
			delete(message, "id")
			params := maps.Clone(message["params"].(map[string]any))
			if meta, ok := params["_meta"].(map[string]any); ok {
				meta = maps.Clone(meta)
				for _, key := range []string{"progressToken", "traceparent", "tracestate", "baggage"} {
					delete(meta, key)
				}
				params["_meta"] = meta
			}
			message["params"] = params
		} else if message["method"] != nil {
			delete(message, "id")
		}
		stable = append(stable, message)
	}
	text, _ := json.Marshal(stable) // It was decoded from JSON.
	return string(text)
}

// location is where a value is within a body.
type location int

const (
	envelope location = iota // At the top, or in arrays there.
	method
	elsewhere
)

// scanner walks a body's tokens, and so sees the repeated keys that decoding would lose.
type scanner struct {
	tokens *json.Decoder
	calls  bool
	// ambiguity matters only if the body calls a tool.
	ambiguity error
}

func (s *scanner) value(at location, depth int) error {
	if depth == maxDepth {
		s.ambiguity = fmt.Errorf("it is nested over %d deep", maxDepth)
	}
	token, err := s.tokens.Token()
	switch token := token.(type) {
	case string:
		s.calls = s.calls || at == method && fold(token) == callMethod
	case json.Number:
		if !plainNumber.MatchString(token.String()) {
			s.ambiguity = errors.New("a number is too long")
		}
	case json.Delim:
		for keys := map[string]bool{}; err == nil && s.tokens.More(); {
			inner := at
			if token == '{' {
				inner, err = s.key(at, keys)
			}
			if err == nil {
				err = s.value(inner, depth+1)
			}
		}
		if err == nil {
			_, err = s.tokens.Token()
		}
	}
	return err
}

// key reads the next key of an object, and returns the place of its value.
func (s *scanner) key(at location, seen map[string]bool) (location, error) {
	token, err := s.tokens.Token()
	key, _ := token.(string)
	name := fold(key)
	if seen[name] {
		s.ambiguity = fmt.Errorf("the key %.40q comes twice, if case is ignored", key)
	}
	if seen[name] = true; at == envelope && name == "method" {
		return method, err
	}
	return elsewhere, err
}
