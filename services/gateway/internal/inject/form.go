package inject

import (
	"bytes"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"slices"
	"strconv"
)

// maxForm is the largest form that is filled in. A larger one is forwarded unchanged.
const maxForm = 1 << 20

// fillForm fills in the fields that hold their placeholders, and returns those.
func (e *Exchange) fillForm(fields []field) ([]field, error) {
	req := e.req
	if len(fields) == 0 || req.Body == nil || req.ContentLength > maxForm || req.Header.Get("Content-Encoding") != "" {
		return nil, nil
	}
	kind, params, _ := mime.ParseMediaType(req.Header.Get("Content-Type"))
	if kind != "application/x-www-form-urlencoded" && kind != "multipart/form-data" {
		return nil, nil
	}
	form, err := io.ReadAll(io.LimitReader(req.Body, maxForm+1))
	if err != nil {
		return nil, refuse(http.StatusBadRequest, "form-unreadable", "the form did not arrive whole: %v", err)
	}
	req.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(form), req.Body), req.Body}
	if len(form) > maxForm {
		return nil, nil
	}

	var filled []field
	if kind == "multipart/form-data" {
		form, filled, kind, err = e.fillParts(form, params["boundary"], fields)
	} else {
		kind = req.Header.Get("Content-Type")
		form, filled, err = e.fillPairs(form, fields)
	}
	if len(filled) == 0 {
		return nil, err
	}
	req.Header.Set("Content-Type", kind)
	req.Header.Set("Content-Length", strconv.Itoa(len(form)))
	req.Body, req.GetBody = io.NopCloser(bytes.NewReader(form)), nil
	req.ContentLength, req.TransferEncoding = int64(len(form)), nil
	return filled, nil
}

func (e *Exchange) fillPairs(form []byte, fields []field) ([]byte, []field, error) {
	// Many servers parse JSON or XML regardless of the content type, and would then find the secret inside
	// some other field. Form encoders always escape these characters.
	if bytes.ContainsAny(form, `"<`) {
		return nil, nil, nil
	}
	var filled []field
	pairs := string(form)
	for _, f := range fields {
		next, found, err := e.putInPairs(pairs, f)
		if err != nil {
			return nil, nil, err
		}
		if pairs = next; found {
			filled = append(filled, f)
		}
	}
	return []byte(pairs), filled, nil
}

// fillParts encodes the form again, with a boundary that the guest did not choose, and also returns the
// new content type. A form that can't be parsed is not filled in.
func (e *Exchange) fillParts(form []byte, boundary string, fields []field) ([]byte, []field, string, error) {
	var out bytes.Buffer
	var filled []field
	writer := multipart.NewWriter(&out)
	for _, p := range readParts(form, boundary) {
		for _, f := range fields {
			if p.FormName() != f.name || string(p.content) != f.grant.placeholder || p.FileName() != "" || slices.Contains(filled, f) {
				continue
			}
			value, err := e.use(f.grant)
			if err != nil {
				return nil, nil, "", err
			}
			// Further headers could have the server decode the value into something else.
			clear(p.Header)
			p.Header.Set("Content-Disposition", `form-data; name=`+strconv.Quote(f.name))
			p.content, filled = []byte(value), append(filled, f)
		}
		content, _ := writer.CreatePart(p.Header) // Writing to a buffer cannot fail.
		_, _ = content.Write(p.content)
	}
	_ = writer.Close()
	return out.Bytes(), filled, writer.FormDataContentType(), nil
}

type part struct {
	*multipart.Part
	content []byte
}

func readParts(form []byte, boundary string) []part {
	var parts []part
	reader := multipart.NewReader(bytes.NewReader(form), boundary)
	for {
		next, err := reader.NextRawPart()
		if errors.Is(err, io.EOF) && errors.Unwrap(err) == nil { // A wrapped EOF means that the form is truncated.
			return parts
		}
		if err != nil {
			return nil
		}
		content, err := io.ReadAll(next)
		if err != nil {
			return nil
		}
		parts = append(parts, part{next, content})
	}
}
