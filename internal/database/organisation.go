package database

import (
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var organisationPattern = regexp.MustCompile(`^[\w-]{1,128}$`)

// CheckOrganisation rejects an organisation's name that is not safe to use in a key.
func CheckOrganisation(organisation string) error {
	if !organisationPattern.MatchString(organisation) {
		return status.Errorf(codes.InvalidArgument, "%.140q is not an organisation: use up to 128 letters, digits, '-' and '_'", organisation)
	}
	return nil
}
