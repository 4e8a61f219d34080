// Package reply writes JSON responses, with errors in the format of E2B's API.
package reply

import (
	"encoding/json"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The SDKs retry after 502 and 503, so only requests that had no effect may get those.
var statuses = map[codes.Code]int{
	codes.InvalidArgument:    http.StatusBadRequest,
	codes.OutOfRange:         http.StatusBadRequest,
	codes.Unauthenticated:    http.StatusUnauthorized,
	codes.PermissionDenied:   http.StatusForbidden,
	codes.NotFound:           http.StatusNotFound,
	codes.AlreadyExists:      http.StatusConflict,
	codes.FailedPrecondition: http.StatusConflict,
	codes.Aborted:            http.StatusConflict,
	codes.ResourceExhausted:  http.StatusTooManyRequests,
	codes.Unimplemented:      http.StatusNotImplemented,
}

// Problem is an error's body.
type Problem struct {
	Code      int    `json:"code"`
	Message   string `json:"message"`
	SandboxID string `json:"sandboxId,omitempty"`
	Advice    string `json:"advice,omitempty"`
}

// Of converts an error of the public API to a Problem.
func Of(err error) Problem {
	problem := Problem{Code: http.StatusInternalServerError, Message: status.Convert(err).Message()}
	if code, ok := statuses[status.Code(err)]; ok {
		problem.Code = code
	}
	return problem
}

// JSON writes value as the response.
func JSON(w http.ResponseWriter, code int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(value)
}

// Status writes an error with an HTTP status and a message.
func Status(w http.ResponseWriter, code int, message string) {
	JSON(w, code, Problem{Code: code, Message: message})
}

// Error writes an error of the public API.
func Error(w http.ResponseWriter, err error) {
	problem := Of(err)
	JSON(w, problem.Code, problem)
}

// Unreachable writes the error for a sandbox or port that cannot be reached.
func Unreachable(w http.ResponseWriter, id, message string) {
	JSON(w, http.StatusBadGateway, Problem{Code: http.StatusBadGateway, Message: message, SandboxID: id})
}
