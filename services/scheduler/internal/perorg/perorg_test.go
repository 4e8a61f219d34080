package perorg

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func manyUnreachableAndOneHealthy() (orgs []string) {
	for i := range 300 {
		orgs = append(orgs, fmt.Sprint("unreachable-", i))
	}
	return append(orgs, "healthy")
}

func TestALoopServesAHealthyOrganisationHoweverManyHang(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var lists, healthy, hung atomic.Int32
		Loop{
			Every: time.Second,
			List: func(context.Context) ([]string, error) {
				if lists.Add(1) > 1 {
					return nil, errors.New("the list is unreachable too")
				}
				return manyUnreachableAndOneHealthy(), nil
			},
			Pass: func(ctx context.Context, org string) error {
				if org == "healthy" {
					healthy.Add(1)
				} else {
					hung.Add(1)
					<-ctx.Done()
				}
				return nil
			},
		}.Run(ctx)
		assert.GreaterOrEqual(t, healthy.Load(), int32(59))
		assert.EqualValues(t, 300, hung.Load())
	})
}

func TestEachWaitsForSlowOrganisationsTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		err := Each(manyUnreachableAndOneHealthy(), func(org string) error {
			if org == "healthy" {
				assert.Equal(t, sequentialTime, time.Since(began))
				return nil
			}
			time.Sleep(10 * time.Second)
			return errors.New(org)
		})
		assert.EqualError(t, err, "unreachable-0")
		assert.Equal(t, sequentialTime+10*time.Second, time.Since(began))
	})
}
